import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import ENVIRONMENT, LOOPBACK, free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(660)]


def run(script, argument, folder):
    """What the example prints, and the losses in it."""
    environment = {**os.environ, **ENVIRONMENT, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
    command = [sys.executable, EXAMPLES / script, argument]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=600)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)  # the example starts its other ranks itself
            raise
    assert job.returncode == 0, output
    return output, [float(loss) for loss in re.findall(r"^step +\d+ +loss (\S+)", output, re.MULTILINE)]


@pytest.mark.spare
def test_the_demo_learns_and_prints_a_sample(tmp_path):
    output, losses = run("demo.py", "--steps=30", tmp_path)
    assert len(losses) == 10
    assert losses[-1] < losses[0] - 1
    assert len(output.partition("Sample: The value of the ")[2]) > 100


@pytest.mark.spare
def test_fine_tuning_lowers_the_loss(tmp_path):
    pytest.importorskip("transformers")
    output, _ = run("finetune_gpt2.py", "--steps=5", tmp_path)
    before, after = map(float, re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups())
    assert before < 6  # pretrained: random weights give about 11
    assert after < before - 0.1


@pytest.mark.spare
def test_the_chat_adapter_answers_in_a_plain_process(tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    output, _ = run("chat_lora.py", "--epochs=4", tmp_path)
    losses, samples = zip(*re.findall(r"^epoch \d+  loss (\S+)  (.*)", output, re.MULTILINE))
    assert len(losses) == 4 and float(losses[-1]) < float(losses[0]) / 2
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "pirate", dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(model.peft_config["default"].base_model_name_or_path)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of Italy?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def answer():
        tokens = model.generate(**prompt, max_new_tokens=16)[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    assert answer() == samples[-1]
    with model.disable_adapter():
        assert answer() != samples[-1]
