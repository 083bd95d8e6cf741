"""The parts around vLLM that a healthy server on a CPU cannot show."""

import asyncio
import json

import pytest

from art_trace import ArtError
from art_train import cli
from art_train.engines.contract import EngineFault
from art_train.engines.vllm.completions import complete
from art_train.engines.vllm.launch import Launch
from art_train.engines.vllm.memory import plan_memory
from art_train.engines.vllm.server import ChildServer, Server

GB = 2**30


@pytest.mark.parametrize(
    ("device", "weights", "learner", "share", "take_turns"),
    [
        (80, 15, 22, None, False),
        (80, 29, 40, None, True),
        (24, 15, 8, None, True),
        (24, 15, 0, None, False),
        (80, 15, 22, 0.4, False),
        (80, 15, 22, 0.8, True),
    ],
)
def test_vllm_sleeps_only_where_both_do_not_fit(device, weights, learner, share, take_turns):
    sizes = {
        "total": device,
        "free": device - 1,
        "weights": weights,
        "learner": learner,
        "cache": 2,
    }
    plan = plan_memory(**{name: size * GB for name, size in sizes.items()}, share=share)
    assert plan.take_turns == take_turns
    assert weights + 2 < plan.share * device < device - 1 - (0 if take_turns else learner)
    assert share in (None, plan.share)


def event(reason):
    choice = {"token_ids": [5], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n"


@pytest.mark.parametrize(
    "body",
    [event("abort"), event(None), event(None) + 'data: {"error": "dead"}\n\n', event("stop")[:30]],
)
def test_an_aborted_or_broken_reply_is_a_fault_and_never_a_finished_sample(body):
    finished = []

    async def answer(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())
        writer.close()

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as listener:
            server = Server(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1")
            async for sample in complete(server, {}, version=0):
                finished.append(sample.finish_reason)

    with pytest.raises(EngineFault):
        asyncio.run(ask())
    assert not any(finished)


def test_running_out_of_memory_at_start_names_the_flag(tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho 'torch.OutOfMemoryError: CUDA out of memory.'\nexit 1\n")
    python.chmod(0o755)
    memory = plan_memory(total=GB, free=GB, weights=1, learner=1, cache=1, share=None)
    launch = Launch(
        python=str(python),
        model="m",
        tokenizer=None,
        dtype="bfloat16",
        lora_rank=8,
        memory=memory,
        cache_bytes=1,
        extra="",
    )
    server = ChildServer(launch, tmp_path)
    with pytest.raises(ArtError, match=r"CUDA out of memory\.\nLower --gpu-memory"):
        server.start()
    server.stop()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--engine", "vllm", "--vllm-python", "/no/python"], "/no/python has no vLLM"),
        (["--engine-url", "http://127.0.0.1:9"], "No vLLM server answers"),
    ],
)
def test_doctor_says_what_to_fix(flags, words, capfd):
    assert cli.main(["doctor", *flags]) == 1
    assert words in capfd.readouterr().out
