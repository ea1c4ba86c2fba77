"""Validating `TF_CONFIG` before TensorFlow, which hangs or fails verbosely on an invalid one."""

import dataclasses
import json
import os
import re
from typing import NoReturn

from tfga.errors import InputError

_CHIEF_JOBS = ("chief", "master")  # The second is the older name, which some services write.
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class TFConfig:
    addresses: list[str]  # The chief's comes first.
    index: int | None  # None for an evaluator, which is not one of them.

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def encode_for_tensorflow(self) -> str:
        """With one job, since TensorFlow rejects some that schedulers write."""
        task = {"type": "worker", "index": self.index}
        return json.dumps({"cluster": {"worker": self.addresses}, "task": task})


def _raise_invalid_config(cause: str) -> NoReturn:
    raise InputError(f"TF_CONFIG {cause}. It should look like {_EXAMPLE}")


def read_tf_config() -> TFConfig | None:
    try:
        config = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
    except json.JSONDecodeError as error:
        _raise_invalid_config(f"is not valid JSON ({error})")
    if config == {}:
        return None
    for key in ("cluster", "task"):
        if not isinstance(config, dict) or not isinstance(config.get(key), dict):
            _raise_invalid_config(f'has no "{key}" object')
    task = config["task"]
    jobs = {job: x for job, x in config["cluster"].items() if job != "evaluator" and x != []}
    for job, addresses in jobs.items():
        if job not in (*_CHIEF_JOBS, "worker"):
            _raise_invalid_config(f'has a "{job}" job, but tfga uses only "worker" and "chief"')
        if not isinstance(addresses, list):
            _raise_invalid_config(f'must give "{job}" a list of addresses')
        for address in addresses:
            port = re.fullmatch(r"\S+:(\d+)", str(address))
            if not port or not 0 < int(port[1]) < 65536:
                _raise_invalid_config(f"has the address {address!r}, which is not host:port")
    chiefs = [address for job in _CHIEF_JOBS for address in jobs.get(job, [])]
    if len(chiefs) > 1:
        _raise_invalid_config('must give a list of addresses with one at most for "chief"')
    all_addresses = chiefs + jobs.get("worker", [])
    if task.get("type") == "evaluator":
        return TFConfig(all_addresses, None)
    if len(set(all_addresses)) < len(all_addresses):
        _raise_invalid_config("lists an address twice")
    job_addresses, index = jobs.get(str(task.get("type")), []), task.get("index")
    if not str(index).isdigit() or int(index) >= len(job_addresses):
        _raise_invalid_config(
            f"names the task {json.dumps(task)}, whose type or index is not in its cluster"
        )
    return TFConfig(all_addresses, all_addresses.index(job_addresses[int(index)]))
