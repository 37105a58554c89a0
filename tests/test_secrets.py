"""No secret reaches a file, a name or the terminal, and steps still get them. All of these are made up."""

import gzip
import io
import json
import subprocess
import zipfile

import pytest

from executor.backends.remote.package import make_package
from executor.identity.graph import Graph
from executor.store.withheld import WITHHELD
from executor.worker.bundle import make_bundle
from stepwell_common import secrets
from stepwell_common.secrets import MASK, find, mask_text


def made_up(label):
    """Each secret has this mark in it, so that one search finds a leak of any, or of a part."""
    return f"Zq7Leak{label}4x9"


def token(label):
    return "hf_" + made_up(label).ljust(34, "k")


SIGNED = f"https://bucket.example/data.jsonl?X-Amz-Expires=60&X-Amz-Signature={made_up('Signed')}"
PEM = f"-----BEGIN PRIVATE KEY-----\n{made_up('Pem') * 5}\n{made_up('End')}==\n-----END PRIVATE KEY-----"
ENVIRONMENT = {
    "WANDB_KEY": made_up("Wandb"),
    "ACME_TOKEN": made_up("Acme"),
    "DECLARED": made_up("Declared"),
    "DATABASE_URL": f"postgres://me:{made_up('Login')}@db.example/runs",
    "EOS_TOKEN": "<|endoftext|>",
}
EXPERIMENT = f"""
from dataclasses import field
from executor import command
OPENAI_API_KEY = {made_up("Constant")!r}

@dataclass(frozen=True)
class Judge:
    private_key: str = {made_up("Nested")!r}
    url: str = {SIGNED!r}

@dataclass(frozen=True)
class Config:
    api_key: str = "none"
    model: str = {token("Model")!r}
    judge: Judge = Judge()
    extra: dict = field(default_factory=lambda: {{"deep": [{{"wandb_key": {made_up("Deep")!r}}}]}})
    how: str = "well"

@step
def talk(ctx, config: Config):
    given = [config.api_key, config.model, config.judge.private_key, config.judge.url, OPENAI_API_KEY]
    given += [config.extra["deep"][0]["wandb_key"], os.environ["DATABASE_URL"].split(":")[2].split("@")[0]]
    given += [os.environ[name] for name in ("WANDB_KEY", "ACME_TOKEN", "DECLARED", "SLACK_TOKEN")]
    given.append("hf_" + "Zq7" + "Leak".ljust(31, "m"))
    assert all("Leak" in each for each in given)
    for each in given:
        print("using", each[:5], end="", flush=True)
        print(each[5:], os.environ["EOS_TOKEN"], flush=True)
        os.system(f"echo 'a child has {{each}}' >&2")
        ctx.phase(each)
        ctx.log({{"loss": 0.5, "note": each, each: 1, "token": "the"}})
    for line in {PEM!r}.splitlines():
        print(line, flush=True)
        time.sleep(0.01)
    ctx.log({{"password": "Zq7" + "LeakLogged"}})
    if config.how == "raise":
        os.environ["LATE_SECRET"] = late = "Zq7" + "LeakLate1"
        raise ValueError(*given, late)
    if config.how == "die":
        print("last words", config.api_key, end="", flush=True)
        os.killpg(0, 9)
    return {{"loss": 0.5, "given": given, "secret": "elephant"}}

@step
def after(ctx, talked, key: str):
    return len(str(talked.result[key][0] if key == "given" else talked.result[key]))

def build(config: Config):
    talked = talk(config).options(
        name="talk-" + config.api_key, secrets=["DECLARED"], env={{"SLACK_TOKEN": {made_up("Option")!r}}}
    )
    program = command(
        [sys.executable, "program.py", "--api-key", {made_up("Flag")!r}, "--token={made_up("Joined")}"],
        env={{"HF_TOKEN": {made_up("Program")!r}}},
    )
    return [after(talked, "given" if config.how == "use" else "secret"), program]

if __name__ == "__main__":
    main(build, Config())
"""
PROGRAM = """
import json, os, sys
given = [sys.argv[2], sys.argv[3].partition("=")[2], os.environ["HF_TOKEN"]]
assert all("Leak" in each for each in given)
print(*given, sys.argv)
open(os.environ["STEPWELL_METRICS"], "w").write(json.dumps({"note": given[0], "result": {"all": given}}))
"""
SWEEP = f"""
experiment: experiment.py:build
matrix:
  api_key: [{made_up("First")}, {made_up("Second")}]
  model: [{token("Axis")}]
select: {{minimize: loss}}
"""


def everything_in(folder):
    for path in folder.rglob("*"):
        data = path.read_bytes() if path.is_file() else b""
        yield path, str(path).encode() + (gzip.decompress(data) if path.suffix == ".gz" else data)


def test_no_secret_reaches_a_file_a_name_or_the_terminal(project, tmp_path_factory):
    cache, key = tmp_path_factory.mktemp("cache"), f"api_key={made_up('Override')}"
    project.env |= ENVIRONMENT | {"XDG_CACHE_HOME": str(cache)}
    project.script(EXPERIMENT)
    project.write("program.py", PROGRAM)
    project.write("sweep.yaml", SWEEP)
    finished = [first := project.run(key)]
    assert first.column("result")["after"] == len("elephant")
    assert first.column("result")[f"talk-{MASK}"]["loss"] == 0.5
    assert first.column("result")["program"]["all"] == [WITHHELD] * 3
    finished += [project.run(key, f"how={how}", status=1) for how in ("raise", "die", "use")]
    assert "held a secret, so it was not stored" in finished[-1].steps["after"]["error"]
    finished.append(project.finish(project.start("experiment.py", "--help")))
    finished.append(project.finish(project.start("experiment.py", f"--{key}"), status=2))
    finished.append(project.stepwell("sweep", "sweep.yaml", "--dry-run"))
    finished.append(sweep := project.stepwell("sweep", "sweep.yaml", "--json"))
    assert len({member["name"] for member in json.loads(sweep.out)["members"]}) == 2
    finished.append(project.stepwell("report", "outputs", "--out", "outputs/all.html"))

    finished.append(rotated := project.stepwell("why", "experiment.py", f"api_key={made_up('Rotated')}"))
    project.edit("experiment.py", "time.sleep(0.01)", "time.sleep(0.02)")
    finished.append(why := project.stepwell("why", "experiment.py", key))
    assert "secret differs" in rotated.out and "talk was edited" in why.out
    finished += [project.stepwell("keep", "experiment.py", key), project.run(key)]
    assert set(finished[-1].column("state").values()) == {"cached"}

    assert not [line for each in finished for line in (each.out + each.err).splitlines() if "Leak" in line]
    stored = dict([*everything_in(project.folder / "outputs"), *everything_in(cache)])
    assert not [path for path, data in stored.items() if b"Leak" in data]
    for ordinary in b"using [secret] <|endoftext|>\n", b"a child has [secret]", b'"token": "the"':
        assert any(ordinary in data for data in stored.values())
    assert any(data.endswith(b"last words [secret]") for data in stored.values())


@pytest.mark.parametrize(
    "text",
    [
        "Authorization: Bearer {}",
        "https://host.example/a?sv=1&sig={}&sp=r",
        "Command '['go', '--api-key', '{}']' failed",
        "go --hf-token {} --lr 1",
        "Config(wandb_key='{}', lr=1)",
        '{{"ACME_TOKEN": "{}"}}',
    ],
)
def test_a_secret_is_known_by_what_stands_before_it(text):
    assert mask_text(text.format(made_up("Context")), ()) == text.format(MASK)


def test_ordinary_text_and_data_are_left_alone():
    text = """sk-learn-is-a-library-for-learning rlhf_0123456789abcdef0123456789abcdef sort_key=step_000100
        eos_token: endoftext_50256 api_key=load_key_from_v2() the secret 1234567890123 db://me:password@db
        max_tokens=100000000000 commit 0123456789abcdef0123456789abcdef01234567 the key: runs/2024/model-7b"""
    assert mask_text(text, ()) == text
    data = {
        "token": "ing",
        "secret": "elephant",
        "example_key": "0123456789abcdef",
        "words": ["password", "a"],
    }
    assert secrets.mask_data(data) == data
    assert not list(
        find({"password": "postgres", "api_key": "not-needed", "token": "<|im_end|>", "secret": "42"})
    )
    assert mask_text("abc123 0abc1234", ["abc123"]) == f"{MASK} 0abc1234"


def test_a_secret_that_is_a_number_leaves_the_json_output_whole(project):
    project.script("""
        @step
        def count(ctx): return [1234, os.environ["PIN"], "1 of 1"]
        main(count().options(secrets=["PIN", "SWITCH"]))
    """)
    assert project.run(PIN="1234", SWITCH="1").column("result") == {"count": [1234, WITHHELD, "1 of 1"]}


def test_an_untracked_file_with_a_token_stays_off_the_cluster(tmp_path, capsys):
    files = {"notes.txt": token("Notes"), "judge.yaml": f"api_key: {made_up('File')}", "data.txt": "plain"}
    for name, text in (files | {"fixture.txt": token("Committed")}).items():
        (tmp_path / name).write_text(text)
    for words in ["init", "-q"], ["add", "fixture.txt"]:
        subprocess.run(["git", *words], cwd=tmp_path, check=True)
    names = zipfile.ZipFile(io.BytesIO(make_package(tmp_path, make_bundle(Graph()), []).data)).namelist()
    assert {name for name in names if name.startswith("project/")} == {
        "project/data.txt",
        "project/fixture.txt",
    }
    assert "judge.yaml, notes.txt" in capsys.readouterr().err


def test_a_secret_that_a_step_puts_in_the_environment_is_masked_from_then_on(project):
    project.write(".env", "JUDGE_API_KEY=Zq8Lm3Xw7Kd2")
    project.script("""
        @step
        def judge(ctx):
            print("before", flush=True)
            os.environ.update([Path(".env").read_text().split("=")])
            print("using", key := os.environ["JUDGE_API_KEY"], flush=True)
            ctx.log({"note": f"using {key}"}, step=1)
            Path(f"cache-{key}").touch()
        main(judge())
    """)
    project.run()
    stored = b"".join(path.read_bytes() for path in project.folder.glob("outputs/**/*") if path.is_file())
    assert b"before\nusing [secret]\n" in stored and b"Zq8Lm3Xw7Kd2" not in stored
