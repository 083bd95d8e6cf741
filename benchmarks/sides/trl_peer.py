"""TRL's GRPOTrainer, and transformers.generate, on one merged row for each rollout."""

from __future__ import annotations

import math
import tempfile

import datasets
import peft
import torch
import transformers
import trl
import trl.trainer.utils

from benchmarks.sides import peak_gigabytes, serve, timed
from benchmarks.workloads import LORA_ALPHA, LORA_RANK, REPLY, WORKLOADS, Rollout


class Trl:
    peak_gigabytes = staticmethod(peak_gigabytes)

    def __init__(self, model: str) -> None:
        cuda = torch.cuda.is_available()
        # Without a GPU, TRL computes logits for the prompt too. That waste should not count for us,
        # and in this module the switch only chooses which positions are scored.
        assert callable(trl.trainer.utils._use_triton)
        trl.trainer.utils._use_triton = lambda device: True
        self._folder = tempfile.TemporaryDirectory()
        self._trainer = trl.GRPOTrainer(
            model=transformers.AutoModelForCausalLM.from_pretrained(
                model, dtype=torch.bfloat16 if cuda else torch.float32
            ),
            peft_config=peft.LoraConfig(
                r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear"
            ),
            processing_class=transformers.AutoTokenizer.from_pretrained(model),
            reward_funcs=lambda completions, **_: [0.0] * len(completions),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"] * 16}),
            args=trl.GRPOConfig(
                output_dir=self._folder.name,
                use_cpu=not cuda,
                bf16=cuda,
                gradient_checkpointing=False,
                disable_dropout=True,
                report_to="none",
                num_generations=8,
                per_device_train_batch_size=16,
                max_completion_length=REPLY,
                generation_kwargs={"min_new_tokens": REPLY},
                loss_type="dapo",
                beta=0.0,
            ),
        )
        self._trainer.current_gradient_accumulation_steps = 1
        self._model, self._device = self._trainer.model, self._trainer.accelerator.device
        self._weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._weights, lr=1e-6, weight_decay=0.0, fused=True)

    def update(self, workload: str, micro_batch: int = 1, rows: int | None = None) -> float:
        rollouts = WORKLOADS[workload].rollouts()[:rows]
        try:
            return timed(lambda: self._update(rollouts, micro_batch))
        except torch.OutOfMemoryError:
            self._optimizer.zero_grad()
            return math.inf

    def step(self, micro_batch: int) -> float:
        """Sample each turn as the trainer's tool loop does, then update."""
        rollouts = WORKLOADS["short"].rollouts()

        def work() -> None:
            for turn in range(len(rollouts[0].replies)):
                prompts = [rollout.calls()[turn][0] for rollout in rollouts]
                replies = self._trainer._generate_single_turn(prompts, None, {}, 8)[0]
                for rollout, reply in zip(rollouts, replies, strict=True):
                    rollout.replies[turn] = reply
            self._update(rollouts, micro_batch)

        return timed(work)

    def sample(self, workload: str, tokens: int) -> float:
        """Tokens a second."""
        prompts = self._tensor([rollout.prompt for rollout in WORKLOADS[workload].rollouts()])
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        options = {"attention_mask": torch.ones_like(prompts), "do_sample": True, "top_k": 0}
        self._model.eval()
        seconds = timed(lambda: self._model.generate(input_ids=prompts, **lengths, **options))
        return len(prompts) * tokens / seconds

    def _tensor(self, values: object) -> torch.Tensor:
        return torch.tensor(values, device=self._device)

    def _update(self, rollouts: list[Rollout], micro_batch: int) -> None:
        self._model.train()
        total = self._tensor(sum(sum(rollout.merged()[1]) for rollout in rollouts))
        for start in range(0, len(rollouts), micro_batch):
            some = rollouts[start : start + micro_batch]
            prompts = self._tensor([rollout.prompt for rollout in some])
            completions, sampled = self._tensor([rollout.merged() for rollout in some]).unbind(1)
            batch = {
                "prompt_ids": prompts,
                "prompt_mask": torch.ones_like(prompts),
                "completion_ids": completions,
                "completion_mask": torch.ones_like(completions),
                "tool_mask": sampled,
                "advantages": self._tensor([rollout.advantage for rollout in some]),
                "num_items_in_batch": total,
            }
            self._trainer.compute_loss(self._model, batch).backward()
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()


if __name__ == "__main__":
    serve(Trl)
