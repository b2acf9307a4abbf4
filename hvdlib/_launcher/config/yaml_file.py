"""horovodrun's YAML file, as the flags that it stands for."""

import difflib
from collections.abc import Collection, Iterator
from typing import Any

_MOST_BYTES = 1 << 20
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def _named_alike(prefix: str, keys: str) -> dict[str, str]:
    return {key.rstrip("?"): prefix + key.replace("_", "-") for key in keys.split()}


# The flag for each key. A trailing "?" marks a switch.
_SECTIONS = {
    "params": _named_alike(
        "",
        "fusion_threshold_mb cycle_time_ms cache_capacity "
        "hierarchical_allreduce? hierarchical_allgather? torus_allreduce?",
    ),
    "autotune": {"enabled": "autotune?"}
    | _named_alike(
        "autotune-",
        "log_file warmup_samples steps_per_sample bayes_opt_max_samples gaussian_process_noise",
    ),
    "timeline": _named_alike("timeline-", "filename mark_cycles?"),
    "stall_check": {"enabled": "stall-check?"}
    | _named_alike("stall-check-", "warning_time_seconds shutdown_time_seconds"),
    "library_options": _named_alike(
        "", "mpi_threads_disable? num_nccl_streams thread_affinity gloo_timeout_seconds"
    ),
    "logging": _named_alike("log-", "level hide_timestamp?")
    | {"with_timestamp": "log-hide-timestamp?", "without_timestamp": "log-hide-timestamp?"},
}


def _entries(where: str, table: Any, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must hold lines of the form KEY: VALUE")
    for given, value in table.items():
        if (key := given.lower().replace("-", "_")) not in known:
            close = difflib.get_close_matches(key, list(known), n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise ValueError(f"{where}: unknown key {given!r}; {hint}")
        if value not in ("", "~", "null"):
            yield key, value


def _flag(where: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{where} must be one value")
    if not name.endswith("?"):
        return f"--{name}={value}"
    if value.lower() not in _TRUE + _FALSE:
        raise ValueError(f"{where} must be true or false, not {value!r}")
    return ("--" if value.lower() in _TRUE else "--no-") + name.removesuffix("?")


def read_config(path: str) -> list[str]:
    import yaml

    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"{path} is larger than {_MOST_BYTES >> 20} MiB")
        # This loader leaves every value as text, for the flag's own parser.
        document = yaml.load(data, yaml.BaseLoader) or {}
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    flags = []
    for section, content in _entries(path, document, ["controller", *_SECTIONS]):
        if section != "controller":
            for key, value in _entries(f"{path}: {section}", content, _SECTIONS[section]):
                flags.append(_flag(f"{path}: {section}.{key}", _SECTIONS[section][key], value))
        elif isinstance(content, str) and content.lower() in ("gloo", "mpi"):
            flags.append(f"--{content.lower()}")
        else:
            raise ValueError(f"{path}: controller must be gloo or mpi")
    return flags
