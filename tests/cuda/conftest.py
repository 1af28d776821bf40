import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def _accelerate_interpreter():
    """Triton's interpreter patches its whole language at each nested call. Once is enough."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if os.environ.get("TRITON_INTERPRET") == "1":
            from triton.runtime.interpreter import InterpretedFunction

            patch_and_call, called = InterpretedFunction.__call__, set()

            def call_function(function, *arguments, **keywords):
                if function in called:
                    return function.rewrite()(*arguments, **keywords)
                called.add(function)
                return patch_and_call(function, *arguments, **keywords)

            monkeypatch.setattr(InterpretedFunction, "__call__", call_function)
        yield
