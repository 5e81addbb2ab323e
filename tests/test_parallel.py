import os
import subprocess
import sys

import pytest

from retold import RetoldError, parallel

SCRIPT = """
import pathlib, sys, threading, time
from retold import parallel
parallel.cores, parallel._WORTH_IT, parallel._BATCH = lambda: 2, 0, 1
print("started", flush=True)
threading.Thread(target=time.sleep, args=[60], daemon=True).start()
print(sorted(found for _, found in parallel.each_file(str, [*map(pathlib.Path, "abc")])))
"""


def test_workers_do_not_run_a_script_that_has_no_main_guard_again(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, script], text=True, timeout=120)
    assert printed.splitlines() == ["started", "['a', 'b', 'c']"]


def test_a_worker_that_dies_is_a_clear_error():
    with pytest.raises(RetoldError, match="worker process was killed"):
        list(parallel._in_workers(os._exit, [[1], [1]]))
