import socket
import subprocess
import sys

import torch
import two_processes
from torch.testing import assert_close


def test_two_processes_share_the_work_and_agree(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [f"--master-port={port}", two_processes.__file__, tmp_path]
    subprocess.run([sys.executable, *launch, *script], check=True, timeout=600)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    alone = two_processes.work(tmp_path, 0)

    assert first["kept"] == second["kept"] == alone["kept"]
    assert_close(first["repaired"], alone["repaired"], rtol=0.01, atol=1e-3)
    for name in ("repaired", "student", "gated"):
        assert_close(first[name], second[name], rtol=0, atol=0)
    assert set(first["seen"][-3:]).isdisjoint(second["seen"][-3:])
    assert first["refusal"] == second["refusal"]
    assert not (tmp_path / "by the second").exists()
    assert (tmp_path / "alone/plan.json").exists()
