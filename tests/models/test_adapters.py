import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import rlhf
from rlhf.engine.network import Reading
from rlhf.models.agent import Agent
from tests import tiny
from tests.engine.test_families import stock_logprobs

PAIRS = [([3, 4, 5], [6, 7, 8, 9])]


def logprobs(runner):
    return runner.read(Reading(PAIRS, 1.0))["logprobs"]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_base_serves_policy_reference_and_critic_and_never_changes(tmp_path, family, precision):
    trainer = rlhf.Trainer(tiny.job(tmp_path, family, lora={"rank": 2}, precision=precision))
    agent = trainer.agent
    start, bases = logprobs(agent.policy), []
    list(trainer)
    for runner in (agent.policy, agent.reference, agent.critic):
        named = runner.network.model.base_model.named_parameters()
        bases.append({weight.data_ptr() for name, weight in named if "lora_" not in name})
        assert not any(module.training for module in runner.network.modules())
    assert bases[0] == bases[1] == bases[2]
    assert torch.equal(logprobs(agent.reference), start) and not torch.allclose(
        logprobs(agent.policy), start, atol=0.01
    )
    for learner in trainer.learners.values():
        assert all(weight.any() for name, weight in learner.weights().items() if "lora_B" in name)


@pytest.mark.parametrize("merge", [False, True])
def test_the_export_is_the_trained_policy(tmp_path, merge):
    trainer = rlhf.Trainer(tiny.job(tmp_path, lora={"rank": 2, "merge": merge}))
    list(trainer)
    model = (AutoModelForCausalLM if merge else AutoPeftModelForCausalLM).from_pretrained(tmp_path / "run/policy")
    torch.testing.assert_close(stock_logprobs(model, PAIRS, 1.0), logprobs(trainer.agent.policy))
    assert (tmp_path / "run/policy/adapter_config.json").exists() != merge
    rlhf.train(rlhf.load_config(tmp_path / "run/config.yaml", [f"--lora.merge={not merge}"]))
    assert (tmp_path / "run/policy/adapter_config.json").exists() == merge


@pytest.mark.parametrize("options", [{"lora_dropout": 0.5}, {"bias": "all"}, {"modules_to_save": ["ln_f"]}])
def test_a_continued_adapter_trains_and_as_it_started_is_the_reference(tmp_path, options):
    config = tiny.job(tmp_path, "gpt2", lora={"adapter": str(tmp_path)})
    settings = LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", fan_in_fan_out=True, **options)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(config["policy"]["model"]), settings).eval()
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path)
    trainer = rlhf.Trainer(config)
    steps = list(trainer)
    assert abs(steps[0].metrics["kl/reference"]) < 1e-4 < abs(steps[-1].metrics["kl/reference"])
    torch.testing.assert_close(logprobs(trainer.agent.reference), stock_logprobs(adapted, PAIRS, 1.0))
    exported = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/policy")
    torch.testing.assert_close(stock_logprobs(exported, PAIRS, 1.0), logprobs(trainer.agent.policy))


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("mode", ["separate", "shared"])
def test_a_runs_critic_reads_the_same_from_its_folder_and_as_another_runs_start(tmp_path, mode, lora):
    config = tiny.job(tmp_path, critic={"mode": mode, "lr": 0.01}) | {"lora": lora}
    first = rlhf.Trainer(config)
    list(first)
    expected = first.agent.values(PAIRS)
    torch.testing.assert_close(Agent(first.config, first.ranks, tmp_path / "run", learn=False).values(PAIRS), expected)
    second = rlhf.Trainer(
        config | {"output": str(tmp_path / "next"), "critic": {"model": str(tmp_path / "run/critic")}}
    )
    torch.testing.assert_close(second.agent.values(PAIRS), expected)
    list(second)
    reread = Agent(second.config, second.ranks, tmp_path / "next", learn=False)
    torch.testing.assert_close(reread.values(PAIRS), second.agent.values(PAIRS))


def test_targets_that_name_no_module_are_refused(tmp_path):
    with pytest.raises(rlhf.UserError, match=r"lora\.targets"):
        rlhf.Trainer(tiny.job(tmp_path, lora={"targets": ["nowhere"]}))
    with pytest.raises(rlhf.UserError, match=r"lora\.targets does not fit the critic"):
        rlhf.Trainer(tiny.job(tmp_path, lora={"targets": ["lm_head"]}))
