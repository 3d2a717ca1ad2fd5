"""Imports, signals, threads, forks and exits, each in a process of its own."""

import pytest
from support import run


def test_the_import_needs_no_pytorch():
    program = """
        import sys, tensorferry
        print("torch" in sys.modules, "cpu:0" in tensorferry.devices())
    """
    assert run(program) == "False True"


def test_a_wait_lets_other_threads_run_and_answers_ctrl_c(tmp_path):
    program = """
        import os, signal, sys, threading, time, numpy, tensorferry as tf
        tensor = tf.Device(DEVICE).upload(numpy.random.rand(1 << 20))
        path = sys.argv[1] + "/a.safetensors"
        tf.save({"old": tensor}, path)
        written = lambda: int(open("/proc/self/io").read().split()[3])
        def interrupt(start):
            while written() < start + (16 << 20):
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt, args=[written()], daemon=True).start()
        try:
            tf.save({str(number): tensor for number in range(500)}, path)
        except KeyboardInterrupt:
            print(list(tf.Checkpoint(path)), os.listdir(sys.argv[1]))
    """
    assert run(program, tmp_path) == "['old'] ['a.safetensors']"


@pytest.mark.parametrize("ending", ["", "del model, handle; gc.collect()", "sys.exit(0)"])
def test_an_exit_with_work_in_flight_is_clean(ending):
    program = f"""
        import gc, sys, threading, numpy, torch, tensorferry as tf
        from tensorferry.torch import offload
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
        handle = offload(model, "12MiB", DEVICE)
        model.cycle = [model, handle]
        device = tf.Device("cpu")
        def churn():
            while True:
                device.from_dlpack(numpy.ones(1 << 16)).checksum()
        threading.Thread(target=churn, daemon=True).start()
        outputs = [model(torch.ones(64, 1024, device=DEVICE)) for _ in range(4)]
        print("done")
        {ending}
    """
    assert run(program) == "done"


def test_a_forked_loader_reads_files_while_the_parent_swaps(tmp_path):
    program = """
        import gc, sys, torch, tensorferry as tf
        from tensorferry.torch import load_file, offload, save_file
        path = sys.argv[1] + "/sample.safetensors"
        save_file({"x": torch.arange(512.0)}, path)
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
        handle = offload(model, "4MiB", DEVICE)
        inherited = tf.Device("cpu").zeros([4], "U8")
        expected = model(load_file(path, DEVICE)["x"][None])
        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                globals().update(model=None, handle=None)
                gc.collect()
                try:
                    inherited.tobytes()
                except tf.UnavailableError:
                    return load_file(path)["x"]
        loader = torch.utils.data.DataLoader(Samples(), num_workers=2, multiprocessing_context="fork")
        print(sum(torch.equal(model(x.to(DEVICE)), expected) for _ in range(3) for x in loader))
    """
    assert run(program, tmp_path) == "24"


@pytest.mark.parametrize("is_mapped", [False, True])
def test_the_host_never_holds_a_model_twice(tmp_path, is_mapped):
    program = """
        import sys, torch, safetensors.torch
        from tensorferry.torch import offload
        def status(field):
            return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) << 10
        build = lambda count: torch.nn.Sequential(*(torch.nn.Linear(2048, 1024) for _ in range(count)))
        offload(build(8), "32MiB", DEVICE)
        path = sys.argv[1] + "/model.safetensors"
        torch.ones(7 << 20).sum()  # From here on, glibc keeps freed blocks of this size.
        before = status("VmRSS")
        model = build(96)
        if sys.argv[2] == "True":
            from tensorferry.torch import save_file
            save_file(model.state_dict(), path)
            model.load_state_dict(safetensors.torch.load_file(path), assign=True)
            __import__("ctypes").CDLL(None).malloc_trim(0)
        open("/proc/self/clear_refs", "w").write("5")
        handle = offload(model, "32MiB", DEVICE)
        print((status("VmHWM") - before) / (96 * 8 << 20))
    """
    assert float(run(program, tmp_path, is_mapped)) < 1.4


def test_a_child_that_is_forked_in_mid_pass_gets_an_error():
    program = """
        import os, threading, torch, tensorferry as tf
        from tensorferry.torch import offload
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
        handle = offload(model, "64KiB", "cpu")
        holder = threading.Thread(target=handle._pool.lock.acquire)
        holder.start()
        holder.join()
        if os.fork() == 0:
            try:
                model(torch.ones(64))
            except tf.UnavailableError:
                os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(program) == "7"


def test_a_collectives_write_is_kept(tmp_path):
    program = """
        import os, sys, torch, torch.distributed as dist
        from tensorferry.torch import offload
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/group", rank=rank, world_size=2)
        model = torch.nn.ParameterList([torch.full([1 << 20], rank + 1.0) for _ in range(6)])
        handle = offload(model, "16MiB", DEVICE)
        for weight in model:
            dist.broadcast(weight, 1)
        handle.sleep()
        values = {float(it) for weight in model for it in weight.detach().aminmax()}
        dist.destroy_process_group()
        if rank == 0:
            print(values, os.wait()[1])
    """
    assert run(program, tmp_path) == "{2.0} 0"
