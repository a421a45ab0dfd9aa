"""Real engine servers, started as the runtime starts them but without Ray."""

import contextlib

from tests.support.ranks import free_port
from vime.runtime.engines.host import EngineHost

SECRET = "a-secret-for-tests"


@contextlib.contextmanager
def running_engines(compiled):
    """Yields the hosts of the job's engines, healthy and on free ports. The job needs an `output_root`.

    All nodes are this one, on loopback. An engine's further nodes come before its first.
    """
    hosts = []
    try:
        for planned in compiled.layout.engines:
            engine = planned.model_copy(update={"port": free_port()})
            for node_rank in reversed(range(len(engine.parts))):
                hosts.append(EngineHost(compiled, engine, SECRET, node_rank, "127.0.0.1"))
                hosts[-1].start()
        yield hosts
    finally:
        for host in hosts:
            host.close()
