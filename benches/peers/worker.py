"""kazoo's side of the benchmark. worker.rs describes the protocol. One process serves one trial."""

import os
import sys
import threading
import time
import traceback

from kazoo.client import KazooClient  # type: ignore[import]

Grant = tuple[int, int, int, int, int]


def contend(client: KazooClient, root: str, path: int, hold: float, grants: list[Grant], over: threading.Event) -> None:
    lock = client.Lock(f"{root}/{path}")
    try:
        while not over.is_set():
            asked = time.monotonic_ns()
            with lock:
                granted = time.monotonic_ns()
                if hold:
                    time.sleep(hold)
                # kazoo has no token, so its sequence number stands in for the order check.
                grants.append((path, int(lock.node[-10:]), asked, granted, time.monotonic_ns()))
    except Exception:
        if not over.is_set():
            traceback.print_exc()
            os._exit(1)


def main() -> None:
    servers, root, *numbers, _recipe = input().split()
    sessions, tasks, paths, hold = map(int, numbers)
    clients = [KazooClient(servers, timeout=20) for _ in range(sessions)]
    for client in clients:
        client.start()
    grants: list[Grant] = []
    over = threading.Event()
    for task in range(tasks):
        arguments = (clients[task % sessions], root, task % paths, hold / 1000, grants, over)
        threading.Thread(target=contend, args=arguments, daemon=True).start()
    print("started", flush=True)
    while input() == "mark":
        print(time.monotonic_ns(), time.process_time_ns(), flush=True)
    over.set()
    report = [" ".join(map(str, grant)) for grant in list(grants)]
    for client in clients:
        client.stop()
    print(*report, "end", sep="\n")
    sys.stdout.flush()
    # Waiting threads would hold up an orderly exit.
    os._exit(0)


if __name__ == "__main__":
    main()
