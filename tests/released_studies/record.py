"""Records the folders that a release's `study` and `tune` write.

Run it with the release's checkout first on the path:

    PYTHONPATH=CHECKOUT python -P tests/released_studies/record.py tests/released_studies/COMMIT.zip
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

WORKLOAD = Path(__file__).resolve().parents[1] / "full_rank.py"
STUDY = ("study", "--submissions=adamw,sprint", "--workloads=full_rank.py:FullRank")
TUNE = ("tune", "--submission_path=adamw", "--workloads=full_rank.py", "--num_tuning_trials=2")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(WORKLOAD, scratch)
        for command in ([*STUDY, "--num_studies=1"], TUNE):
            argv = [sys.executable, "-P", "-m", "algoperf_shim", *command]
            subprocess.run(argv, cwd=scratch, check=False)  # The first release has no `tune`.
        with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path(scratch).rglob("*")):
                if path.suffix in (".json", ".csv"):
                    archive.write(path, path.relative_to(scratch))
