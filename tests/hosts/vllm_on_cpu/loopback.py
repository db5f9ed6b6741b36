"""The TCPStore where data-parallel ranks meet listens on every address unless given a socket."""

import importlib
import socket

from torch.distributed import TCPStore


def install():
    for name in ("torch.distributed.rendezvous", "vllm.distributed.utils"):
        importlib.import_module(name).TCPStore = _store


def _store(host_name, port, **options):
    if options.get("is_master") and options.get("master_listen_fd") is None:
        options["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
    return TCPStore(host_name, port, **options)
