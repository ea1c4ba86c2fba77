"""Keeping the traffic between workers away from HTTP proxies, which gRPC obeys even on loopback."""

import os
import re

_EXCEPTIONS, _DEFAULT_EXCEPTIONS = "no_grpc_proxy", "no_proxy"  # gRPC reads the first that is set.


def bypass_proxy_for_workers() -> None:
    """Adds the hosts of `TF_CONFIG` to gRPC's exceptions. Other connections keep their proxy."""
    hosts = re.findall(r'"\[?([^"\s]+?)\]?:\d+"', os.environ.get("TF_CONFIG", ""))
    if hosts:
        existing = os.environ.get(_EXCEPTIONS, os.environ.get(_DEFAULT_EXCEPTIONS, ""))
        os.environ[_EXCEPTIONS] = ",".join(dict.fromkeys(filter(None, [existing, *hosts])))
