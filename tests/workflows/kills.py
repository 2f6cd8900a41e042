"""Commands in processes of their own, which are killed outright at a chosen use of a file."""

import gc
import multiprocessing
import os
import signal
import sys

_FILE_EVENTS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["dloss_hf.workflows.train.job", "dloss_hf.workflows.generate.job", "dloss_hf.models.tiny"]
)


def run(words, folder, kill_at=0):
    """The exit status, and how many uses of files in `folder` the command had made."""
    uses = _CONTEXT.Value("i", 0, lock=False)
    process = _CONTEXT.Process(target=_main, args=(words, str(folder), kill_at, uses))
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode, uses.value


def _main(words, folder, kill_at, uses):
    import huggingface_hub.constants

    from dloss_hf.cli.main import main
    from dloss_hf.imaging import store

    def count(event, arguments):
        if event in _FILE_EVENTS and str(arguments[0]).startswith(folder):
            uses.value += 1
            if uses.value == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    huggingface_hub.constants.HF_HOME = os.path.join(folder, "home")
    store._SHARD_BYTES = 1  # as if the scans were large
    gc.freeze()  # as in conftest.py
    sys.addaudithook(count)
    sys.exit(main(words))
