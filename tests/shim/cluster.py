"""A real Slurm of one node, which listens on the loopback address alone."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.2)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def settings(folder):
    node = socket.gethostname().partition(".")[0]
    keys = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{node}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/socket,cred_expire=5",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "node",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "KillWait": 1,
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "NodeName": f"{node} NodeAddr=127.0.0.1 CPUs=2",
    }
    queues = "usual Default=YES", "hidden Hidden=YES", "urgent PriorityTier=9"
    lines = [f"{key}={value}" for key, value in keys.items()]
    return "\n".join([*lines, *(f"PartitionName={queue} Nodes=ALL" for queue in queues), ""])


@pytest.fixture(scope="module")
def slurm():
    path = f"{os.environ['PATH']}:/usr/sbin"
    programs = {name: shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd")}
    if not all(programs.values()) or os.geteuid():
        pytest.skip("it needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with contextlib.ExitStack() as stack:
        (folder := Path(stack.enter_context(tempfile.TemporaryDirectory()))).chmod(0o755)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(64))
        (folder / "slurm.conf").write_text(settings(folder))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "SLURM_CONF", f"{folder}/slurm.conf"
        )
        log = stack.enter_context((folder / "log").open("w"))
        own = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        for name, flags in (
            ("munged", ["--foreground", "--force", f"--socket={folder}/socket", *own]),
            ("slurmctld", ["-D"]),
            ("slurmd", ["-D"]),
        ):
            daemon = subprocess.Popen([programs[name], *flags], stdout=log, stderr=log)
            stack.callback(stack.enter_context(daemon).terminate)
            time.sleep(0.5)
        try:
            until(lambda: "idle" in ask("sinfo", "-h", "-o", "%t"), 30)
        except AssertionError:
            pytest.skip(f"Slurm does not start here: {(folder / 'log').read_text()[-500:]}")
        stack.callback(ask, "scancel", "--me")
        yield
