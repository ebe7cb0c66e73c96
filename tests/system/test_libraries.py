"""The programs that people really have, with the real libraries."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import finish

pytestmark = pytest.mark.libraries
REPOSITORY = Path(__file__).parents[2]
TINY = "vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8"


def assert_all_direct(project, run):
    assert (list(run.served), run.misses, run.report["traced"]) == (["direct_hits"], {}, 0), project.why()


def printed(run, word):
    return [json.loads(line[len(word) :]) for line in run.stdout.splitlines() if line.startswith(word)]


def test_trainer_saves_and_resumes_with_torch_compile_s_keys(project):
    project.write(f"""
        import transformers, safetensors.torch
        transformers.set_seed(0)
        config = transformers.BertConfig({TINY})
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0
        model = transformers.BertForSequenceClassification(config)
        rows = [{{"input_ids": torch.arange(6) + i, "labels": i % 2}} for i in range(8)]
        mode = os.environ["MODE"]
        arguments = transformers.TrainingArguments(
            "out", max_steps=4, save_steps=2, per_device_train_batch_size=2, use_cpu=True, report_to=[],
            torch_compile=True, torch_compile_backend="eager" if mode == "stock" else "inductor",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint="out/checkpoint-2" if VERSION else None)
        saved = safetensors.torch.load_file("out/checkpoint-4/model.safetensors")
        print("KEYS", json.dumps(sorted(saved)))
        print("WEIGHT", json.dumps(saved["classifier.weight"].flatten().tolist()))
    """)
    stock = project.run(MODE="stock", disable=1)
    cold = project.run(MODE="preheat")
    resumed = project.run(MODE="preheat", VERSION=1, compiler=False)
    assert_all_direct(project, resumed)
    assert printed(stock, "KEYS") == printed(cold, "KEYS") == printed(resumed, "KEYS")
    assert printed(resumed, "WEIGHT")[0] == pytest.approx(printed(stock, "WEIGHT")[0], abs=1e-5)


def test_lightning_fit(project):
    project.write("""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4, 1)
            def training_step(self, batch, index): return self.layer(batch).square().mean()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        def run(compile):
            model = Model()
            off = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
            trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **off)
            trainer.fit(compile(model), torch.utils.data.DataLoader(data(6, 4), batch_size=2))
            return model.layer.weight.detach()
    """).run()
    assert_all_direct(project, project.run(compiler=False))


def test_sentence_transformers_encode_from_a_thread_pool(project):
    project.write("""
        from concurrent.futures import ThreadPoolExecutor
        from sentence_transformers import SentenceTransformer
        texts = [[f"the {animal} sleeps", "it is late now"] for animal in ("cat", "dog", "fox", "owl")] * 3
        def run(compile):
            model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
            inner = model[0].auto_model
            del inner.encoder.layer[1:]  # The other five are alike, and would be most of the compile.
            inner.forward = compile(inner.forward)
            first = model.encode(texts[0], convert_to_tensor=True)
            with ThreadPoolExecutor(4) as pool:
                return first, list(pool.map(lambda pair: model.encode(pair, convert_to_tensor=True), texts))
    """).run()
    assert_all_direct(project, project.run(compiler=False))


def test_generate_with_a_cache_gives_eager_s_tokens(project):
    project.write(f"""
        import transformers
        def run(compile):
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config({TINY})).eval()
            model.forward = compile(model.forward)
            return model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=6, do_sample=False, pad_token_id=0)
    """).run()
    assert_all_direct(project, project.run(compiler=False))


# How the model is made, what changes, and what `why` must then say.
LLAMAS = {
    "flex_attention": ("config._attn_implementation = 'flex_attention'", "layer.self_attn.scaling *= 2", "scaling"),
    "freezing": ("torch._inductor.config.freezing = True", "layer.mlp.up_proj.weight.data[0, 0] += 1", "up_proj"),
}


@pytest.mark.table
@pytest.mark.parametrize("recipe", LLAMAS)
def test_tuned_llama_generates_from_stored_code_until_it_changes(project, recipe):
    setup, change, reason = LLAMAS[recipe]
    project.write(f"""
        import transformers
        sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
        config = transformers.LlamaConfig(vocab_size=32, **sizes)
        {setup}
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config).eval()
        layer = model.model.layers[0]
        if VERSION: {change}
        model.forward = torch.compile(model.forward)
        options = dict(max_new_tokens=2, do_sample=False, return_dict_in_generate=True, output_logits=True)
        print("LOGITS", json.dumps(torch.cat(model.generate(torch.arange(3, 9)[None], **options).logits).tolist()))
    """)
    cold, warm = project.run(), project.run(compiler=False)
    assert_all_direct(project, warm)
    assert printed(warm, "LOGITS") == printed(cold, "LOGITS")
    assert project.run(VERSION=1, on_miss="error", check=False).status and reason in project.why()


def test_redefined_ipython_cell(project):
    project.write("""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        cells = ["%load_ext preheat", "import torch", "def step(): return 1"]
        define = "@torch.compile\\ndef f(x): return x + step()"
        call = "seen.append(f(torch.zeros(4))[0].item())"
        for cell in [*cells, "seen = []", define, call, "def step(): return 2", call, cells[2], define, call]:
            shell.run_cell(cell).raise_error()
        assert shell.user_ns["seen"] == [1, 2, 1]
    """)

    def notebook(**options):
        environment = project.environment(IPYTHONDIR=project.root / "ipython", **options)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return finish(
            subprocess.Popen([sys.executable, "app.py"], cwd=project.folder, env=environment, **pipes)
        ).succeeded()

    assert notebook().served == {"compiles": 2, "direct_hits": 1}
    assert notebook(compiler=False).served == {"direct_hits": 3}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_main_job(project, origin):
    def call(*command, **options):
        subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)

    source = project.root / "source"
    shutil.copytree(REPOSITORY / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--wheel", source)
        [requirement] = source.glob("dist/*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "."],
        ):
            call("git", *command, cwd=source)
        requirement = f"git+file://{source}"
    home = project.root / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", home)
    call(sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install", "--no-deps", requirement)
    shutil.rmtree(source)
    # torch is borrowed from this environment. A folder named in a .pth file does not bring our editable install along.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    project.write(
        f"assert preheat.__file__.startswith({str(home)!r})\ndef run(compile): return compile(lambda x: x + 1)(data(4))"
    )
    for compiler, served in ((True, {"compiles": 1}), (False, {"direct_hits": 1})):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [home / "bin" / "preheat", "run", "app.py"]
        process = subprocess.Popen(command, cwd=project.folder, env=project.environment(compiler), **pipes)
        assert finish(process).succeeded().served == served
