"""A small multi-worker server that never stalls on a compiler.

POST rows of BF16 `[gate, up]`, and get back their MXFP8 codes followed by the swizzled scales.
The parent imports cake_jit but not torch, so it is safe to fork. Each worker warms up, captures
CUDA graphs if it has a GPU, and only then takes requests.

    cake-jit prewarm --arch sm_90a --from usage.txt
    CAKE_JIT_NO_COMPILE=1 python server.py --record usage.txt
"""

import argparse
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import cake_jit

GRAPH_ROWS = (1, 4, 16, 64, 128)
MAX_REQUEST_BYTES = 1 << 30


class Engine:
    def __init__(self, device, k, record):
        import torch

        self.device, self.k, self.graphs = device, k, {}
        cake_jit.warmup(device, forms="gated_act.mxfp8_fwd_row", record=record)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            for rows in GRAPH_ROWS:
                x = torch.zeros(rows, 2 * k, dtype=torch.bfloat16, device=device)
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    result = cake_jit.silu_and_mul_mxfp8_quantize(x)
                self.graphs[rows] = graph, x, result

    def quantize(self, body):
        import torch

        x = torch.frombuffer(bytearray(body), dtype=torch.bfloat16).view(-1, 2 * self.k)
        rows = len(x)
        if bucket := next((size for size in self.graphs if size >= rows), None):
            graph, padded, result = self.graphs[bucket]
            padded[:rows] = x
            padded[rows:] = 0  # zero rows have zero scales, as the scales' padding must
            graph.replay()
        else:
            result = cake_jit.silu_and_mul_mxfp8_quantize(x.to(self.device))
        parts = [
            t.view(torch.uint8).flatten() for t in (result.row_output[:rows], result.row_scales)
        ]
        reply = torch.cat(parts).cpu()
        return ctypes.string_at(reply.data_ptr(), len(reply))


class Handler(BaseHTTPRequestHandler):
    timeout = 60

    def do_POST(self):
        engine, length = self.server.engine, self.headers.get("Content-Length", "")
        row_bytes = 4 * engine.k
        size = int(length) if length.isdecimal() and len(length) < 20 else 0
        if not 0 < size <= MAX_REQUEST_BYTES or size % row_bytes:
            self.send_error(400, f"the body must be rows of {row_bytes} bytes, 1 GiB at most")
        elif len(body := self.rfile.read(size)) < size:
            self.send_error(400, "the body is shorter than its Content-Length")
        else:
            reply = engine.quantize(body)
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)


def work(server, rank, args):
    import torch

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops the workers
    torch.set_num_threads(max(1, torch.get_num_threads() // args.workers))
    on_gpu = args.device == "cuda" or (args.device is None and torch.cuda.is_available())
    device = torch.device(f"cuda:{rank % max(1, torch.cuda.device_count())}" if on_gpu else "cpu")
    try:
        server.engine = Engine(device, args.k, args.record)
    except (cake_jit.CakeJitError, ValueError) as error:
        sys.exit(f"worker {rank}: {error}")
    ready = f"worker {rank} is ready on {device} with {len(server.engine.graphs)} graphs\n"
    os.write(sys.stdout.fileno(), ready.encode())
    server.serve_forever()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--k", type=int, default=1536, help="the intermediate size")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: GPUs if there are any")
    parser.add_argument("--record", help="a usage record to warm up from")
    args = parser.parse_args()
    if args.workers < 1 or args.k < 1 or args.k % 32:
        parser.error("--workers must be positive, and --k a positive multiple of 32")

    server = HTTPServer((args.host, args.port), Handler)
    print(f"listening on http://{args.host}:{server.server_port}", flush=True)
    fork = multiprocessing.get_context("fork")
    workers = [
        fork.Process(target=work, args=(server, rank, args), daemon=True)
        for rank in range(args.workers)
    ]
    for worker in workers:
        worker.start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        multiprocessing.connection.wait([worker.sentinel for worker in workers])
    except KeyboardInterrupt:
        return 0
    return "a worker stopped"


if __name__ == "__main__":
    sys.exit(main())
