"""How each proxy is run: on one thread, with no log, no buffering and kept-alive upstreams."""

import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from e2e.cluster.cache import PROJECT
from llmscaler.api import sidecar
from llmscaler.api.names import CONTROL_PORT, ENGINE_PORT, PROXY_PORT
from llmscaler.api.sidecar import SidecarConfig


def nginx_config(servers: str, ip: str) -> str:
    return f"""
daemon off;
master_process off;
user root;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 8192; multi_accept on; }}
http {{
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    keepalive_requests 1000000;
    upstream engine {{ {servers} keepalive 64; keepalive_requests 1000000; }}
    server {{
        listen {ip}:{PROXY_PORT} backlog=4096;
        location / {{
            proxy_pass http://engine;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
        }}
    }}
}}
"""


_HAPROXY = f"""
global
    nbthread 1
    maxconn 4096
listen proxy
    mode http
    bind 127.0.0.1:{PROXY_PORT}
    option http-no-delay
    http-reuse always
    timeout connect 5s
    timeout client 1h
    timeout server 1h
    server engine 127.0.0.1:{ENGINE_PORT}
"""


@dataclass(frozen=True)
class Contender:
    command: list[str | Path]
    env: dict[str, str] = field(default_factory=dict)
    # The port and the path that answer 200 once it serves.
    ready_at: tuple[int, str] = (PROXY_PORT, "/health")


def contenders(programs: Path, folder: Path) -> dict[str, Contender]:
    (folder / "nginx.conf").write_text(
        nginx_config(f"server 127.0.0.1:{ENGINE_PORT};", "127.0.0.1")
    )
    (folder / "haproxy.cfg").write_text(_HAPROXY)
    libraries = {"LD_LIBRARY_PATH": ":".join(map(str, programs.glob("usr/lib/*-linux-gnu")))}
    sbin = programs / "usr/sbin"
    return {
        "nginx": Contender([sbin / "nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]),
        "haproxy": Contender([sbin / "haproxy", "-db", "-f", folder / "haproxy.cfg"], libraries),
        "llmscaler": _sidecar(folder),
    }


def _sidecar(folder: Path) -> Contender:
    """The whole process as a pod runs it. It is ready once an inference has succeeded."""
    config = SidecarConfig.model_validate(
        {
            "deployment": "bench",
            "engine": "vllm",
            "drain": {},
            "health": {},
            "hold_seconds": 0,
            "hook_token": "unused",
            "launcher_path": str(folder / "launcher.py"),
            "public_key_path": str(folder / "key.pem"),
        }
    )
    return Contender(
        [fastest_python(), Path(sys.executable).with_name("llmscaler"), "sidecar"],
        {
            sidecar.CONFIG_ENV: config.to_json(),
            "POD_IP": "127.0.0.1",
            "POD_UID": "bench",
            "PYTHONPATH": f"{PROJECT / 'operator'}:{sysconfig.get_path('purelib')}",
        },
        ready_at=(CONTROL_PORT, sidecar.READY_PATH),
    )


def fastest_python() -> str:
    """Debian's, if it has our version: it is built with optimisations, as an image's is."""
    debians = f"/usr/bin/python{sysconfig.get_python_version()}"
    return debians if Path(debians).exists() else sys.executable
