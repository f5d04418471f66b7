import subprocess
import sys


def test_help_imports_nothing_heavy():
    program = "import sys, fedsieve.cli; print(*{'torch', 'numba', 'numpy', 'grpc', 'pydantic'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout.strip() == b""
