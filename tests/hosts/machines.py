"""Real sshd, Slurm and podman on loopback, with all their files in a test's own folder."""

import json
import os
import selectors
import shutil
import socket
import subprocess
import threading
from contextlib import closing, suppress
from pathlib import Path

from pertoken.deploy.ports import reserve_ports
from tests.lab import wait_for

ROOT = Path(__file__).parents[2]
# What an installation needs to find the package index.
_TRUST = ("SSL_CERT_FILE", "SSL_CERT_DIR", "PIP_CERT", "PIP_INDEX_URL", "UV_DEFAULT_INDEX")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def keygen(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


class Sshd:
    """A host with a home of its own, a login banner, and a profile that talks."""

    def __init__(self, folder, held, env, wrapper=(), *, started=True):
        self.home, self.config = folder / "home", folder / "ssh_config"
        self.known_hosts, self.key = folder / "known_hosts", folder / "client"
        self.home.mkdir(parents=True)
        (self.home / ".bashrc").write_text(
            "echo Welcome; echo no tty >&2; printf 'cut short'; cd /\n"
        )
        (folder / "banner").write_text("Authorised use only\n")
        keygen(self.key)
        self.known_hosts.write_text(f"tested {keygen(folder / 'host')}")
        (self.port,) = reserve_ports(1, "127.0.0.1", held)
        env = {name: os.environ[name] for name in _TRUST if name in os.environ} | env
        env = {"HOME": self.home, "UV_PYTHON_DOWNLOADS": "never", "PATH": "/usr/bin:/bin"} | env
        settings = " ".join(json.dumps(f"{name}={value}") for name, value in env.items())
        (folder / "sshd_config").write_text(f"""
            ListenAddress 127.0.0.1:{self.port}
            HostKey {folder}/host
            AuthorizedKeysFile {folder}/client.pub
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            PermitUserRC no
            PidFile none
            UsePAM no
            StrictModes no
            Banner {folder}/banner
            SetEnv {settings}
        """)
        self.connect_to(self.port)
        with suppress(PermissionError):
            Path("/run/sshd").mkdir(exist_ok=True)
        self._log = folder / "log"
        self.command = [*wrapper, shutil.which("sshd"), "-D", "-f", f"{folder}/sshd_config"]
        self.command += ["-E", str(self._log)]
        if started:
            held.callback(held.enter_context(subprocess.Popen(self.command)).terminate)
            wait_for(lambda: listens(self.port))

    @property
    def logins(self):
        return self._log.read_text().count("Accepted publickey")

    def connect_to(self, port):
        self.config.write_text(f"""
            Host *
            HostName 127.0.0.1
            Port {port}
            HostKeyAlias tested
            IdentityFile {self.key}
            IdentitiesOnly yes
            IdentityAgent none
            UserKnownHostsFile {self.known_hosts}
            GlobalKnownHostsFile /dev/null
        """)

    def kept(self):
        return [path.parent for path in self.home.glob(".cache/pertoken/runs/*/*/run.json")]


class Wire:
    """Carries one TCP connection, and can stop doing so without a word, or cut it."""

    def __init__(self, to_port, held):
        self._listener = held.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._listener.getsockname()[1]
        self.carrying, self._cut = threading.Event(), threading.Event()
        self.carrying.set()
        held.callback(self.cut)
        threading.Thread(target=self._carry, args=[to_port], daemon=True).start()

    def cut(self):
        self._cut.set()

    def _carry(self, to_port):
        with (
            suppress(OSError),
            closing(self._listener.accept()[0]) as near,
            socket.create_connection(("127.0.0.1", to_port)) as far,
            selectors.DefaultSelector() as ends,
        ):
            ends.register(near, selectors.EVENT_READ, far)
            ends.register(far, selectors.EVENT_READ, near)
            while not self._cut.is_set():
                for end, _ in ends.select(0.05) if self.carrying.wait(0.05) else ():
                    if not self.carrying.is_set():
                        break
                    if not (data := end.fileobj.recv(1 << 16)):
                        return
                    end.data.sendall(data)


class Cluster:
    def __init__(self, folder, held):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        ports = map(str, reserve_ports(3, "127.0.0.1", held))
        script = held.enter_context(
            subprocess.Popen([ROOT / ".ci/slurm-cluster.sh", folder, *ports])
        )
        held.callback(script.terminate)
        wait_for((folder / "slurmctld.pid").exists)
        wait_for(lambda: self.ask("sinfo", "-hNo", "%T") == ["idle", "idle"])

    def ask(self, *words):
        done = subprocess.run(words, env=os.environ | self.env, capture_output=True, text=True)
        return done.stdout.split()

    def jobs(self):
        """The states of those that wait for nodes, or have them."""
        return self.ask("squeue", "-ho", "%T")


class Podman:
    """A store of its own, with one image: an empty root, into which the system is mounted."""

    IMAGE = "localhost/system:1"

    def __init__(self, folder, held):
        root = folder / "root"
        for name in ("usr", "tmp", "etc"):
            (root / name).mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
        (folder / "containers.conf").write_text(f"""
            [engine]
            runtime = "runc"
            cgroup_manager = "cgroupfs"
            events_logger = "file"
            tmp_dir = "{folder}/tmp"
            lock_type = "file"
            [containers]
            default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
            volumes = ["/usr:/usr:ro"]
        """)
        (folder / "storage.conf").write_text(f"""
            [storage]
            driver = "vfs"
            graphroot = "{folder}/graph"
            runroot = "{folder}/run"
        """)
        # A pull must fail here, and not at someone's registry.
        (folder / "registries.conf").write_text("""
            [[registry]]
            location = "docker.io"
            blocked = true
        """)
        self.env = {
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
            "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
        }
        self.ask("import", shutil.make_archive(folder / "root", "tar", root), self.IMAGE)
        held.callback(self.ask, "rm", "--all", "--force", "--time", "0")

    def ask(self, *words):
        env = os.environ | self.env
        return subprocess.check_output(["podman", *words], env=env, text=True).split()

    def containers(self):
        return self.ask("ps", "--all", "--format", "{{.Names}}")
