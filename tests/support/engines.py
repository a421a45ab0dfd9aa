"""Real engine servers, started as the runtime starts them but without Ray."""

import contextlib

from tests.support.ranks import free_port
from vime.runtime.engines.host import EngineHost

SECRET = "a-secret-for-tests"


@contextlib.contextmanager
def running_engines(compiled):
    """Yields the hosts of the job's engines, healthy and on free ports. The job needs an `output_root`."""
    hosts = []
    try:
        for engine in compiled.layout.engines:
            hosts.append(EngineHost(compiled, engine.model_copy(update={"port": free_port()}), SECRET))
            hosts[-1].start()
        yield hosts
    finally:
        for host in hosts:
            host.close()
