import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "fuzz_readers.py"


def test_mutated_files_give_data_or_a_clear_error():
    result = subprocess.run([sys.executable, SCRIPT, "--mutations", "60"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" 0 failed") >= 10  # and three more with the extras
