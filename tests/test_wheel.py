import zipfile

import pytest

from .support import ROOT, python


@pytest.mark.slow
@pytest.mark.once
def test_the_wheel_runs_the_main_job_from_another_folder(tmp_path):
    python("-m", "build", "--outdir", tmp_path / "dist", ROOT)  # By way of the source archive.
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert not (site / "hparams").exists()
    assert (site / "algoperf_shim/rivals/muon.json").is_file()
    start = f"import sys; sys.path.insert(0, {str(site)!r})\n"
    start += "from algoperf_shim.cli.main import main; main()"
    assert str(site / "algoperf_shim/hparams/nadamw.json") in python(
        "-c", start, "list", cwd=tmp_path
    )
    python(
        "-c", start, "export", "sprint", "--tuning_ruleset=external", "--output_dir=.", cwd=tmp_path
    )
    assert (tmp_path / "external_tuning/sprint/tuning_search_space.json").exists()
    assert "target reached" in python("-c", start, "run", cwd=tmp_path)
