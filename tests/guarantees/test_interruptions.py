"""Guarantee 6: Ctrl-C stops any fit, and a failure leaves the existing model and file intact."""

import _thread
import json
import pickle
import signal
import subprocess
import threading

import numpy as np
import pytest

import mixtura
from mixtura.fitting import api
from mixtura.fitting.preprocessing import PreparedFit
from tests.guarantees.subprocesses import build_python_command, requires_linux, run_script
from tests.support import make_clusters

X, LABELS = make_clusters(200, 3, 2, separation=9)
X_WIDE, _ = make_clusters(300, 60, 2)


@requires_linux
def test_interrupt_stops_each_job_within_one_second(tmp_path):
    """Measure the CPU time of the calling thread, which other processes cannot increase."""
    script = """
        import json, signal, time
        import numpy as np
        import mixtura

        WARM_UP_SIZE = 99
        FULL_SIZE = 10**6

        rng = np.random.default_rng(0)
        X_tall = rng.normal(size=(FULL_SIZE, 4))
        X_wide = rng.normal(size=(30, 3000))
        X_small = X_tall[:99]
        datasets = rng.normal(size=(60, 4000, 3))
        options = {"tol": 0, "max_iter": 1000, "accelerate": False}
        estimator = mixtura.GaussianMixture(2, covariance_type="VVE")

        def fit_with_many_iterations(size):
            max_iter = 1 if size == WARM_UP_SIZE else 10**9
            mixtura.fit(X_tall[:500], 9, tol=0, max_iter=max_iter)

        jobs = {
            "many rows": lambda size: mixtura.fit(X_tall[:size], 9, **options),
            "many iterations": fit_with_many_iterations,
            "select": lambda size: mixtura.select(X_tall[:size], range(1, 2 + size // 10**4)),
            "bootstrap": lambda size: mixtura.fit(X_small, 2).bootstrap(X_small, size),
            "fit_many": lambda size: mixtura.fit_many(
                datasets[:, :size], 8, init="kmeans", **options
            ),
            "iterative M-step": lambda size: estimator.fit(X_wide[:, : size // 2000 + 2]),
            "many columns": lambda size: mixtura.fit(X_wide[:, : size // 20], 1),
        }

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        for job in jobs.values():
            job(WARM_UP_SIZE)
        cpu_seconds = dict.fromkeys(jobs)
        for name, job in jobs.items():
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            start_time = time.thread_time()
            try:
                job(FULL_SIZE)
            except KeyboardInterrupt:
                cpu_seconds[name] = time.thread_time() - start_time
        assert mixtura.fit(X_small, 2).converged
        print(json.dumps(cpu_seconds))
    """
    cpu_seconds = json.loads(run_script(script, tmp_path))
    assert len(cpu_seconds) == 7
    for job_name, seconds in cpu_seconds.items():
        assert seconds is not None, f"{job_name} was not interrupted"
        assert seconds < 1.3, job_name


LONG_CALL_JOBS = {
    "fit": lambda: mixtura.fit(X_WIDE, 2),
    "select": lambda: mixtura.select(X_WIDE),
    "fit_many": lambda: mixtura.fit_many(2 * [X_WIDE], 2, threads=1),
    "estimator": lambda: mixtura.GaussianMixture(2).fit(X_WIDE),
    "estimator auto": lambda: mixtura.GaussianMixture("auto").fit(X_WIDE),
    "partial_fit": lambda: mixtura.GaussianMixture(2).partial_fit(X_WIDE),
    "classifier": lambda: mixtura.MixtureClassifier().fit(X_WIDE, np.arange(300) % 2),
}


@pytest.mark.parametrize("job_name", LONG_CALL_JOBS)
def test_interrupt_returns_during_blocking_call_and_cancels_worker(job_name, monkeypatch):
    release_event = threading.Event()
    prepare_fit = PreparedFit.from_dataset
    worker_threads = []
    completed_calls = []

    def interrupt_and_block(*args, **kwargs):
        if not worker_threads:
            worker_threads.append(threading.current_thread())
            _thread.interrupt_main()
            assert release_event.wait(30)
        prepared_fit = prepare_fit(*args, **kwargs)
        prepared_fit.problem.report_progress(0)  # Raises if the fit has been canceled.
        completed_calls.append(prepared_fit)

    monkeypatch.setattr(PreparedFit, "from_dataset", interrupt_and_block)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            LONG_CALL_JOBS[job_name]()
    finally:
        signal.signal(signal.SIGINT, previous_handler)

    worker = worker_threads[0]
    assert worker is not threading.main_thread()
    assert worker.is_alive()
    release_event.set()
    worker.join(30)
    assert not worker.is_alive()
    assert not completed_calls


@requires_linux
def test_cli_exits_on_interrupt_during_blocking_native_call(tmp_path):
    np.save(tmp_path / "wide.npy", np.random.default_rng(0).normal(size=(30, 100)))
    model_path = tmp_path / "model.json"
    model_path.write_text("original")
    script = """
        import ctypes, signal, sys
        from mixtura import __main__
        from mixtura.fitting import api

        def block_in_native_code(*_, **__):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            print("started", flush=True)
            ctypes.CDLL(None).sleep(600)

        api.find_best_fit = block_in_native_code
        sys.argv[1:] = "fit wide.npy -k 1 --model model.json".split()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        __main__.main()
    """
    command = build_python_command(script)
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "started\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert model_path.read_text() == "original"


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize(
    ("class_name", "method_name"),
    [
        ("GaussianMixture", "fit"),
        ("GaussianMixture", "partial_fit"),
        ("BayesianGaussianMixture", "fit"),
        ("MixtureClassifier", "fit"),
    ],
)
def test_failed_refit_leaves_estimator_unchanged(class_name, method_name, error_type, monkeypatch):
    def raise_error(*_args, **_kwargs):
        raise error_type

    model = getattr(mixtura, class_name)(2, random_state=0)
    fit_method = getattr(model, method_name)
    fit_method(X[:50], LABELS[:50])
    expected_state = pickle.dumps(model)
    monkeypatch.setattr(api, "build_fit", raise_error)
    X_new = X if method_name == "partial_fit" else X[:, :2]
    with pytest.raises(error_type):
        fit_method(X_new, LABELS + 5)
    assert pickle.dumps(model) == expected_state


@requires_linux
@pytest.mark.parametrize("signal_action", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "kill"])
def test_failed_write_leaves_existing_file_unchanged(signal_action, tmp_path):
    """Exceed RLIMIT_FSIZE: the write fails if SIGXFSZ is ignored, or else the process is killed."""
    np.savetxt(tmp_path / "data.csv", X, delimiter=",")
    script = f"""
        import os, resource, signal, sys
        from pathlib import Path
        import mixtura
        from mixtura import cli

        sys.dont_write_bytecode = True
        mixture = mixtura.Mixture([1], [[0, 0, 0]], [[1, 1, 1]])
        mixture.save("model.json")
        mixture.predict(mixture.sample(1))
        mixtura.fit(mixture.sample(50), 1)

        def run_command(command):
            sys.argv[1:] = command.split()
            cli.main()

        for write_output in (
            lambda: mixture.save("output"),
            lambda: run_command("fit data.csv -k 1 --model output"),
            lambda: run_command("sample model.json -n 99 --output output"),
        ):
            Path("output").write_text("original")
            if os.fork() == 0:
                signal.signal(signal.SIGXFSZ, signal.{signal_action})
                resource.setrlimit(resource.RLIMIT_CORE, [0, 0])
                resource.setrlimit(resource.RLIMIT_FSIZE, [100, 100])
                write_output()
                os._exit(0)
            _, status = os.wait()
            exit_code = os.waitstatus_to_exitcode(status)
            print("exited", exit_code, Path("output").read_text(), flush=True)
    """
    expected_exit_code = 1 if signal_action == "SIG_IGN" else -signal.SIGXFSZ
    assert run_script(script, tmp_path).count(f"exited {expected_exit_code} original\n") == 3
