"""The conformance suite, and what it is made of. It needs pytest and transformers: see docs/plugins.md."""

import pytest

pytest.register_assert_rewrite("arc.testing.conformance", "arc.testing.harness")
