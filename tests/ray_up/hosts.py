"""Hosts made of namespaces: each has its own network, processes, home and sshd, and no route beyond their bridge."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HUB_CACHE

from tests.rig import listens, until

ROOT = Path(__file__).resolve().parents[2]
NETWORK, BRIDGE = "10.77.0", "evoke0"
SSHD = shutil.which("sshd") or "/usr/sbin/sshd"


def ccache_variables():
    """Lets the hosts reuse this machine's builds of the native kernels. The locale is part of ccache's key."""
    if not shutil.which("ccache"):
        return ""
    found = {name: os.environ[name] for name in ("LANG", "LC_ALL", "LC_CTYPE", "LC_MESSAGES") if name in os.environ}
    found["CCACHE_DIR"] = subprocess.getoutput("ccache --get-config cache_dir")
    return " ".join(f'"{name}={value}"' for name, value in found.items())


def run(*command, **options):
    return subprocess.run([str(word) for word in command], check=True, **options)


def mac_address(number):
    """A host keeps it across boots. With a new one, it is unreachable until its peers' ARP entries expire."""
    return f"02:00:00:00:00:{number:02x}"


def make_network(folder):
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"], (
        "run this with `make test-cluster`, which gives it a network of its own"
    )
    run("ip", "link", "add", BRIDGE, "address", mac_address(1), "type", "bridge")
    run("ip", "address", "add", f"{NETWORK}.1/24", "dev", BRIDGE)
    run("ip", "link", "set", BRIDGE, "up")
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")


class Host:
    def __init__(self, folder, number, installs=True):
        self.name, self.address = f"host{number}", f"{NETWORK}.{number}"
        self._mac_address = mac_address(number)
        self.folder, self._key, self._boots = folder / self.name, folder / "key", 0
        self.home = self.folder / "home"
        self.home.mkdir(parents=True)
        if installs:
            self._seed_environment()
        users = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
        (self.folder / "passwd").write_text("\n".join([f"root:*:0:0::{self.home}:/bin/bash", *users, ""]))
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {self.name}\n")
        (self.folder / "sshd_config").write_text(
            f"HostKey {self._key}\nAuthorizedKeysFile {self._key}.pub\nStrictModes no\nUsePAM no\nPidFile none\n"
            f"SetEnv PIP_NO_INDEX=1 HF_HUB_OFFLINE=1 HF_HUB_CACHE={HF_HUB_CACHE} {ccache_variables()}\n"
        )

    def boot(self):
        self._boots += 1
        root = self.folder / f"boot{self._boots}"
        link = self.link = f"v{self.name}b{self._boots}"
        (root / "tmp").mkdir(parents=True)
        shared = [
            path
            for path in (ROOT, Path(sys.prefix), Path(sys.base_prefix), Path(HF_HUB_CACHE))
            if path.is_relative_to("/tmp")
        ]
        script = [
            f"hostname {self.name}",
            *(
                f"mkdir -p {root}{path} && mount --rbind {path} {root}{path}"
                for path in map(shlex.quote, map(str, shared))
            ),
            f"mount --rbind {root}/tmp /tmp",
            "mount -t tmpfs tmpfs /dev/shm && mount -t tmpfs tmpfs /run && mkdir /run/sshd",
            *(f"mount --bind {self.folder}/{name} /etc/{name}" for name in ("passwd", "hosts")),
            "echo ready && cat >/dev/null && mount -t sysfs sysfs /sys",
            f"ip link set lo up && ip address add {self.address}/24 dev eth0 && ip link set eth0 up",
            f"{SSHD} -D -f {self.folder}/sshd_config -E {self.folder}/sshd.log; exit",
        ]
        isolation = ["--net", "--pid", "--mount", "--uts", "--ipc", "--fork", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen(
            ["unshare", *isolation, "bash", "-c", " && ".join(script)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._process.stdout.readline() == b"ready\n"
        inside = ["name", "eth0", "address", self._mac_address, "netns", self._process.pid]
        run("ip", "link", "add", link, "type", "veth", "peer", *inside)
        run("ip", "link", "set", link, "master", BRIDGE, "up")
        self._process.stdin.close()
        until(lambda: listens(self.address, 22), 20, f"sshd on {self.name}")

    def ssh(self, command):
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR"]
        words = ["ssh", "-n", "-i", self._key, *(f"-o{option}" for option in options), f"root@{self.address}", command]
        done = subprocess.run(words, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr

    def processes(self, title=""):
        """Those whose command line begins so."""
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE and "".join(process.cmdline()[:1]).startswith(title):
                    found.append(process)
        return found

    def kill(self):
        """As a power cut does."""
        inside = self.processes() if self._process.poll() is None else []
        self._process.kill()
        self._process.wait()
        psutil.wait_procs(inside, 10)
        subprocess.run(["ip", "link", "delete", self.link], capture_output=True)

    def _seed_environment(self):
        """With no index to install from, the host's environment borrows this one's dependencies."""
        venv = self.home / "evoke" / "venv"
        run(sys.executable, "-m", "venv", venv)
        run(venv / "bin" / "pip", "uninstall", "--quiet", "--yes", "setuptools")  # it would hide the newer one
        next(venv.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
        (venv / "bin" / "ray").write_text(f"#!{venv}/bin/python\nfrom ray.scripts.scripts import main\nmain()\n")
        os.chmod(venv / "bin" / "ray", 0o755)
