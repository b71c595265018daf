"""Installs the controller's own copy of pertoken on an SSH host.

The package's own files are sent, whether they came from a checkout, a wheel or a git URL.
"""

import base64
import hashlib
import io
import re
import sysconfig
import threading
import zipfile
from functools import cache
from importlib import metadata
from pathlib import Path

import pertoken
from pertoken import children
from pertoken.errors import HostError
from pertoken.hosts import installer, ssh
from pertoken.quality import harness
from pertoken.spec.host import Host

_PACKAGE = Path(pertoken.__file__).parent
# They are most of an installation's size, and an agent writes no report.
_FOR_REPORTS = ("vl-convert-python", "xlsxwriter")
_INSTALL_SECONDS = 3600.0


def python() -> str:
    """The interpreter, as the host sees it, once `install` has run."""
    return f"{_folder()}/{installer.PYTHON}"


def install(host: Host, stop: threading.Event) -> None:
    status, errors = _run_installer(host, None, stop)
    if status == installer.NEEDS_PIP and (pip := _pip()):
        status, errors = _run_installer(host, pip, stop)
    if status == ssh.FAILED:
        raise HostError(ssh.explain(host, errors))
    if status:
        cause = "it has no python3" if status == ssh.NOT_FOUND else children.last_lines(errors)
        raise HostError(
            f"cannot install pertoken there: {cause}\n"
            "Fix that, or install it yourself and name its interpreter with python:"
        )


def _run_installer(host: Host, pip: bytes | None, stop: threading.Event) -> tuple[int, str]:
    package, wheel = (data and base64.b64encode(data).decode() for data in (_zipped(), pip))
    call = f"install({_folder()!r}, {_requirements()!r}, {package!r}, {wheel!r})"
    script = f"{Path(installer.__file__).read_text()}\n{call}\n"
    done = ssh.run(host, ["python3", "-I", "-"], script, stop, _INSTALL_SECONDS)
    return done.returncode, done.stderr


@cache
def _folder() -> str:
    digest = hashlib.sha256(repr((_files(), _requirements())).encode()).hexdigest()
    return f"~/.cache/pertoken/{pertoken.__version__}-{digest[:12]}"


@cache
def _files() -> dict[str, bytes]:
    paths = sorted(path for path in _PACKAGE.rglob("*") if "__pycache__" not in path.parts)
    files = (path for path in paths if path.is_file() and not path.name.startswith("."))
    return {f"pertoken/{path.relative_to(_PACKAGE)}": path.read_bytes() for path in files}


def _zipped() -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in _files().items():
            archive.writestr(name, content)
    return data.getvalue()


def _requirements() -> list[str]:
    try:
        declared = metadata.requires("pertoken") or []
    except metadata.PackageNotFoundError:
        raise HostError("this pertoken was not installed, so it cannot install itself") from None
    needed = [text for text in declared if "extra ==" not in text]
    if harness.is_importable():
        # It runs beside the servers. Another version could word its questions differently.
        needed.append(f"lm-eval[api]=={metadata.version('lm-eval')}")
    return sorted(text for text in needed if re.split(r"[^\w-]", text)[0] not in _FOR_REPORTS)


def _pip() -> bytes | None:
    """The wheel that this Python keeps for new environments. It runs without being installed."""
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled")
    folders = (bundled, Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled))
    wheels = (wheel for folder in folders for wheel in folder.glob("pip-*.whl"))
    return next((wheel.read_bytes() for wheel in wheels), None)
