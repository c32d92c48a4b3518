"""The machine's own files that every sandbox may read: programs, libraries, and settings without secrets."""

# ruff: noqa: PTH112, PTH117, PTH118, PTH123, PTH207 - every cold start waits for this, and pathlib is slower
import os
import re
import site
import sys
from glob import glob
from os.path import realpath

from reach_workers.tls import CERTIFICATE_VARIABLES

# Named one by one, because /etc and /proc as a whole hold other programs' credentials.
_SYSTEM = """
    /usr /bin /sbin /lib /lib32 /lib64 /nix/store /etc/alternatives /etc/ld.so.cache /etc/ld.so.conf
    /etc/ld.so.conf.d /etc/os-release /etc/lsb-release /etc/debian_version /etc/hostname /etc/shells
    /etc/hosts /etc/host.conf /etc/resolv.conf /etc/nsswitch.conf /etc/gai.conf /etc/services /etc/protocols
    /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/ca-certificates /etc/crypto-policies
    /etc/pki/ca-trust /etc/pki/tls/certs /etc/pki/tls/openssl.cnf /etc/gnutls/config /etc/krb5.conf
    /etc/ssh/ssh_known_hosts /etc/localtime /etc/timezone /etc/locale.alias /etc/passwd /etc/group
    /etc/fonts /var/cache/fontconfig /etc/papersize /etc/terminfo /etc/magic /etc/mime.types
    /etc/httpd/mime.types /etc/httpd/conf/mime.types /etc/apache/mime.types /etc/apache2/mime.types
    /etc/gitattributes /etc/odbcinst.ini /etc/xml /etc/groff /etc/ghostscript /etc/texmf /etc/libreoffice
    /etc/ImageMagick-6 /etc/ImageMagick-7
    /dev/random /dev/urandom /dev/zero /proc/self /proc/cpuinfo /proc/meminfo /proc/stat
    /sys/devices/system/cpu /sys/fs/cgroup
"""
# Not Java's `management` folder, which holds passwords.
_JAVA = ("security", "jvm-amd64.cfg", "jvm-arm64.cfg", "logging.properties", "net.properties")
# Not `etc` or `conda-meta`, which keep the variables that are set for an environment.
_CONDA = ("lib", "libexec", "share", "ssl/openssl.cnf", "ssl/cacert.pem", "ssl/cert.pem")
GIT_CONFIG = "/etc/gitconfig"
# A token in a URL, a header or a helper's script; or another file, which the sandbox could not open.
_UNSAFE_FOR_GIT = re.compile(
    rb"[^\s:/@]+:[^\s/@]*@|https?://[^\s/]*@|extraheader|pass|token|secret|helper\s*=\s*\"?!|\[\s*include",
    re.IGNORECASE,
)


def system_paths() -> set[str]:
    """Real paths, with those of Python and the folders on `PATH`."""
    python = [sys.prefix, sys.base_prefix, os.path.join(sys.prefix, "pyvenv.cfg"), *site.getsitepackages()]
    named = [os.environ.get(name, "") for name in ("PATH", *CERTIFICATE_VARIABLES)]
    java = [f"{folder}/{name}" for folder in glob("/etc/java-*") for name in _JAVA]
    git = [GIT_CONFIG] if may_read_git_config() else []
    conda = [path for folder in named[0].split(os.pathsep) for path in conda_paths(folder)]
    paths = [*_SYSTEM.split(), *java, *git, *conda, *python, *os.pathsep.join(named).split(os.pathsep)]
    return {realpath(path) for path in paths if os.path.isabs(path)} - {"/"}


def conda_paths(programs: str) -> list[str]:
    """What the programs in this folder need, if it belongs to a conda environment."""
    return [f"{programs}/../{name}" for name in _CONDA] if os.path.isdir(f"{programs}/../conda-meta") else []


def may_read_git_config() -> bool:
    """Build machines often keep a token there."""
    try:
        with open(GIT_CONFIG, "rb") as file:
            return not _UNSAFE_FOR_GIT.search(file.read())
    except OSError:
        return False
