"""A stand-in for `python` that starts in a tenth of a second, with torch already imported.

    python warm_python.py serve SOCKET
    python warm_python.py run SOCKET (SCRIPT | -m MODULE) [ARGUMENTS...]

It works as srun does. The client hands its arguments, environment and streams to a server, which forks the
program. The client exits with the program's status, and if the client dies, the program's session is killed.
So the program is no descendant of the client: a test of which processes hangproof ends cannot use this.
"""

import contextlib
import gc
import importlib.util
import json
import os
import resource
import runpy
import select
import signal
import socket
import sys
import threading


def run(address, *args):
    request = {
        "args": args,
        "env": dict(os.environ),
        "cwd": os.getcwd(),
        "file_size": resource.getrlimit(resource.RLIMIT_FSIZE),
    }
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
        while not select.select([server], [], [], 0.05)[0]:
            if os.getppid() != parent:  # a launcher that was killed cannot end its clients
                sys.exit(1)
        status = int(server.recv(16) or -signal.SIGKILL)  # no status comes if the whole session was killed
    sys.exit(status if status >= 0 else 128 - status)


def serve(address):
    """Serve until stdin closes. In a forked process, return its request."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        gc.disable()
        importlib.import_module("torch._dynamo")  # torch, and what its first optimizer or DDP model imports
        gc.freeze()
        gc.enable()
        print("ready", flush=True)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            client, _ = listener.accept()
            with client:
                if os.fork() == 0:
                    listener.close()
                    return fork_for(client)
    os._exit(0)


def fork_for(client):
    """Return the request in a new process. This one stays to report the status, and to end the session."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, streams, _, _ = socket.recv_fds(client, 1 << 20, 3)
    if (pid := os.fork()) == 0:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        return json.loads(message)

    def report_status():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with contextlib.suppress(OSError):
            client.send(str(status).encode())

    threading.Thread(target=report_status).start()
    with contextlib.suppress(OSError):
        client.recv(1)  # until the client has gone
    os.killpg(0, signal.SIGKILL)


def start_as_python_would(args, env, cwd, file_size):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    resource.setrlimit(resource.RLIMIT_FSIZE, file_size)
    sys.path[:1] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):  # this is how `hangproof watch` attaches
        importlib.import_module("sitecustomize")
    if args[0] == "-m":
        sys.argv = args[1:]
        sys.path.insert(0, cwd)
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = args
        sys.path.insert(0, os.path.dirname(os.path.abspath(args[0])))
        runpy.run_path(args[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "run":
        run(*sys.argv[2:])
    start_as_python_would(**serve(sys.argv[2]))
