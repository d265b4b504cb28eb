"""The ranks of one engine: how they meet, talk between steps, and notice that one is lost.

Beside the group whose collectives run inside a step there are two on the CPU, which never wait for a GPU:
one carries the first rank's orders, and one heartbeats. Only tensors and MessagePack travel, never a pickle.
"""

import atexit
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar

import structlog
import torch
import torch.distributed as dist
from msgspec.structs import replace

from arc.distributed.launch import Launch
from arc.system.messages import STDERR, Unframer, frame, frame_length
from arc.types.errors import ArcError

JOIN_SECONDS = 300
HEARTBEAT_SECONDS = 0.5
SILENCE_SECONDS = 20  # after which a rank that gives no heartbeat is lost
GRACE_SECONDS = 2  # for the main thread to report an error of its own, which would say more
STEP_SECONDS = 600  # for a collective. A server's --stall-timeout strikes long before.
FRAME_BYTES = 4096  # most orders fit, and then take one broadcast
LOST = f"another rank has died, or has been silent for {SILENCE_SECONDS} s"
WORKER_COMMAND = (sys.executable, "-m", "arc.engine.follower")
T = TypeVar("T")


def connect(launch: Launch) -> dist.Store:
    serves = launch.rank == 0 and not launch.store_is_up
    try:
        store = dist.TCPStore(
            launch.host, launch.port, None, serves, timedelta(seconds=JOIN_SECONDS), wait_for_workers=False
        )
    except RuntimeError as error:
        raise ArcError(f"cannot reach the other ranks at {launch.host}:{launch.port}: {error}") from None
    return _own_keys(store, launch)


class World:
    """All the ranks. Losing one ends this process with status 1, since no step can finish without it."""

    def __init__(
        self, launch: Launch, store: dist.Store, device: str, workers: list[subprocess.Popen[bytes]]
    ) -> None:
        self._rank, self._workers, self._on_gpu = launch.rank, workers, device == "cuda"
        if self._on_gpu:
            torch.cuda.set_device(launch.local_rank)
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // launch.local_count))
        backend, patience = "nccl" if self._on_gpu else "gloo", timedelta(seconds=STEP_SECONDS)
        dist.init_process_group(
            backend, timeout=patience, world_size=launch.count, rank=launch.rank, store=store
        )
        # A server may be idle for months, and a download may take hours.
        self._orders = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
        self._heartbeats = dist.new_group(backend="gloo", timeout=timedelta(seconds=SILENCE_SECONDS))
        self._leaving, self._lost = threading.Event(), threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._heartbeat.start()
        atexit.register(self.abandon)

    @classmethod
    def lead(cls, launch: Launch | None, count: int, device: str, brief: bytes) -> "World":
        """Joins as the first rank, having started the others unless torchrun did. Each reads `brief`."""
        if launch and launch.rank:
            raise ArcError("under torchrun only arc serve can run as a rank other than the first")
        if dist.is_initialized():
            raise ArcError(
                "a process can have only one engine with --tp at a time: close the other, "
                "or if it failed on a GPU, restart the process"
            )
        workers: list[subprocess.Popen[bytes]] = []
        try:
            launch, store = (launch, connect(launch)) if launch else _start_workers(count, workers)
            store.set("brief", brief)  # type: ignore[arg-type]
            deadline = time.monotonic() + JOIN_SECONDS
            while (arrived := 1 + store.add("arrived", 0)) < count:
                if time.monotonic() > deadline or any(worker.poll() is not None for worker in workers):
                    raise ArcError(f"only {arrived} of the {count} ranks started")
                time.sleep(0.02)
            return cls(launch, store, device, workers)
        except BaseException:
            _end(workers)
            raise

    def broadcast(self, message: T | None, kind: type[T]) -> T | None:
        """Gives every rank the first one's message. None is the last."""
        data = bytearray(frame(message).ljust(FRAME_BYTES, b"\0"))
        self._broadcast(memoryview(data)[:FRAME_BYTES])
        if (end := frame_length(data)) > FRAME_BYTES:
            data = data.ljust(end, b"\0")
            self._broadcast(memoryview(data)[FRAME_BYTES:])
        if self._rank:
            [message] = Unframer(kind | None).feed(data[:end])
        if message is None:
            self._leaving.set()
        return message

    def all_reduce_min(self, value: int = 0) -> int:
        """The minimum of `value` over all ranks; also a barrier."""
        values = torch.tensor([value], device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MIN, self._orders)
        return int(values)

    @contextmanager
    def explaining_loss(self) -> Iterator[None]:
        """Says plainly when a collective fails for want of a rank, which its transport does not."""
        try:
            yield
        except RuntimeError:
            if self._lost.wait(3 * HEARTBEAT_SECONDS):
                raise ArcError(LOST) from None
            raise

    def disband(self) -> None:
        """Leaves in order. Call it after the last message, once the graphs are gone: they hold on to NCCL."""
        self._heartbeat.join()
        dist.destroy_process_group()
        for worker in self._workers:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(SILENCE_SECONDS)
        self.abandon()

    def abandon(self) -> None:
        """Leaves with no word to the others."""
        atexit.unregister(self.abandon)
        self._leaving.set()
        _end(self._workers)
        self._heartbeat.join()
        if dist.is_initialized() and not self._on_gpu:  # NCCL would wait for the ranks that are gone
            dist.destroy_process_group()

    def _broadcast(self, data: memoryview) -> None:
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._orders)

    def _beat(self) -> None:
        """Exchanges heartbeats. The ranks stop together, at the first in which one of them is leaving."""
        try:
            while True:
                leaving = torch.tensor([int(self._leaving.wait(HEARTBEAT_SECONDS))], device="cpu")
                dist.all_reduce(leaving, dist.ReduceOp.MAX, self._heartbeats)
                if leaving:
                    break
        except RuntimeError:
            pass
        self._lost.set()
        if not self._leaving.wait(GRACE_SECONDS):
            structlog.get_logger().error(LOST, rank=self._rank)
            _end(self._workers)
            os._exit(1)


def _start_workers(count: int, workers: list[subprocess.Popen[bytes]]) -> tuple[Launch, dist.Store]:
    """Starts the other ranks. Nothing listens beyond loopback, unless gloo's or NCCL's settings say so."""
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
    launch = Launch(rank=0, count=count, local_rank=0, local_count=count, host=host, port=port)
    # Linux ties a child to the thread that started it, and only the main one is sure to last.
    tied = [str(os.getpid())] if threading.current_thread() is threading.main_thread() else []
    for rank in range(1, count):
        environ = os.environ | replace(launch, rank=rank, local_rank=rank).environ()
        command, stdin = [*WORKER_COMMAND, *tied], subprocess.DEVNULL
        workers.append(
            subprocess.Popen(command, stdin=stdin, stdout=STDERR, env=environ, start_new_session=True)
        )
    return launch, _own_keys(store, launch)


def _own_keys(store: dist.Store, launch: Launch) -> dist.Store:
    """A view of the store apart from torchrun's keys, and from those that an earlier attempt left."""
    return dist.PrefixStore(f"arc/{launch.attempt}", store)


def _end(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.kill()
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(GRACE_SECONDS)
