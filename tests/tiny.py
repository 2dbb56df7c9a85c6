"""A world small enough to learn by heart in seconds: a one-layer BART, four stories and three relations of its own."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import tokenizers

from ceg_jax.batching.batches import Division
from ceg_jax.ceg.batch import EventPacker
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.examples import BartTokenizer
from ceg_jax.ceg.family import CegFamily
from ceg_jax.ceg.model import CEG, param_shapes
from ceg_jax.ceg.pytorch.convert import export_bart
from ceg_jax.data.records import Relation, Story
from ceg_jax.devices import sharding
from ceg_jax.family.base import Family
from ceg_jax.nn.bart import BartConfig
from ceg_jax.settings import StageSettings
from ceg_jax.storage.tensors import write_tensors
from ceg_jax.training.step import Stage

RELATIONS = (
    Relation("wants", "mind", "before <sentence> they want"),
    Relation("feels", "mind", "after <sentence> they feel"),
    Relation("needs", "thing", "for <sentence> they need"),
)
STORIES = (
    Story(
        ("Ann baked bread.", "It burned."), "She opened a window.", ("toast", "proud", "flour", "help", "sad", "air")
    ),
    Story(
        ("Bo lost his keys in the park.", "Night fell."),
        "He slept at a friend's house.",
        ("a long walk", "careless", "keys", "light", "cold and tired", "a torch"),
    ),
    Story(("Cy found a coin.",), "He bought gum.", ("luck", "rich", "good eyes")),
    Story(
        ("Di ran a race.", "She fell.", "She got up again."),
        "The crowd cheered.",
        ("a medal", "fast", "shoes", "rest", "sore", "a plaster", "to finish", "brave", "grit"),
    ),
)
EDGES = (
    "bread MadeOf flour",
    "bread RelatedTo toast",
    "toast CausesDesire air",
    "bread LocatedNear window",
    "air AtLocation window",
    "park HasA light",
    "park LocatedNear house",
    "house HasA window",
    "friend AtLocation house",
    "coin UsedFor gum",
    "coin Causes luck",
    "race HasA crowd",
    "race MotivatedByGoal medal",
)
BART = BartConfig(512, 32, 1, 1, 2, 4, 48, 64, 64)  # encoder and decoder differ, so that mixing them up shows


def tokenizer(release_tokens=False):
    return BartTokenizer(byte_pairs(BartTokenizer.SPECIAL_TOKENS)).with_release_tokens(release_tokens)


def byte_pairs(special):
    backend = tokenizers.ByteLevelBPETokenizer()
    words = [text for story in STORIES for text in (*story.context, story.ending, *story.events)]
    words += [relation.prompt for relation in RELATIONS]
    backend.train_from_iterator([*words, *(f" {text}" for text in words)], BART.vocab_size, 1, False, list(special))
    return tokenizers.Tokenizer.from_str(backend.to_str())


def spec(memory="states", teacher=False, release_tokens=False, **bart):
    config = ModelConfig(dataclasses.replace(BART, **bart), memory, teacher)
    return CegFamily(config, tokenizer(release_tokens), RELATIONS if config.writes_events else (), RELATIONS)


def params(config, scale=0.3):
    """Nothing is zero or one, so that every tensor matters."""
    random = np.random.default_rng(0)
    return jax.tree.map_with_path(
        lambda path, shape: scale * random.standard_normal(shape.shape, np.float32) + (path[-1].key == "scale"),
        param_shapes(config),
    )


def losses(config, params, batch, key=None):
    rngs = None if key is None else {"dropout": key}
    return CEG(config).apply({"params": params}, batch, train=key is not None, rngs=rngs)


@dataclasses.dataclass(frozen=True)
class Toy:
    """A model that is only a loss."""

    GATHERS_WEIGHTS = True

    loss: Callable
    like: dict  # its weights, or their shapes
    weights: Callable = lambda step: {}

    optimiser, logged_rate = Family.optimiser, Family.logged_rate

    def param_shapes(self):
        return jax.eval_shape(lambda params: params, self.like)


def stage(model, learning_rate, steps, mesh=None, micro_batches=1, **settings):
    """A stage whose caller brings the batches."""
    packer = SimpleNamespace(division=Division(1, micro_batches, 1, 1))
    batches = SimpleNamespace(seed=0, steps=steps, steps_per_epoch=steps, packer=packer)
    return Stage(model, StageSettings(learning_rate=learning_rate, **settings), batches, mesh or sharding.make_mesh())


def write_bart(folder, **sizes):
    teacher = spec(teacher=True, **sizes)
    export_bart(teacher, params(teacher.config, scale=0.05), folder)


def write_gpt2(folder, scale=0.05, layers=1, width=32):
    """Under transformers' names."""
    folder.mkdir(parents=True)
    backend, random = byte_pairs(["<|endoftext|>"]), np.random.default_rng(0)
    backend.save(str(folder / "tokenizer.json"))
    sizes = {"vocab_size": backend.get_vocab_size(), "n_positions": 64, "n_embd": width, "n_layer": layers, "n_head": 2}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0} | sizes)
    )
    within = {
        "ln_1": (),
        "ln_2": (),
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    parts = {"ln_f": ()} | {f"h.{n}.{name}": shape for n in range(layers) for name, shape in within.items()}
    shapes = {"wte.weight": (sizes["vocab_size"], width), "wpe.weight": (64, width)}
    for name, multiples in parts.items():
        shape = [width * multiple for multiple in multiples or (1,)]
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    tensors = {
        f"transformer.{name}": scale * random.standard_normal(shape, np.float32) + ("ln_" in name and "weight" in name)
        for name, shape in shapes.items()
    }
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def batch(model, stories=STORIES, division=None, shapes=()):
    examples = model.examples(stories)
    packer = EventPacker(examples, division or Division.of(len(stories)), with_text=model.config.reads_text)
    return packer.batch(np.arange(len(stories)), shapes)


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclasses.dataclass(frozen=True)
class World:
    """The files of a run. Its three splits are the same stories, so that the test shows what was learnt."""

    root: Path

    @classmethod
    def create(cls, root, **sizes):
        write_bart(root / "bart", **sizes)
        write_lines(root / "relations.jsonl", map(dataclasses.asdict, RELATIONS))
        for split in ("train", "dev", "test"):
            plain = [{"story": story.context, "target": story.ending} for story in STORIES]
            write_lines(root / "stories" / f"{split}.txt", plain)
            labelled = [line | {"origin_sentence": story.events} for line, story in zip(plain, STORIES, strict=True)]
            write_lines(root / "labelled" / f"{split}.txt", labelled)
        statements = [
            {"story": [*s.context, s.ending], "sentence": n // 3, "relation": RELATIONS[n % 3].name, "event": event}
            for s in STORIES
            for n, event in enumerate(s.events)
        ]
        write_lines(root / "knowledge.jsonl", statements)
        (root / "graph.txt").write_text("\n".join(EDGES))
        return cls(root)

    def settings(self, changes=None):
        settings = {
            "model.pretrained": self.root / "bart",
            "model.relations": self.root / "relations.jsonl",
            "model.dropout": 0.02,
            "data.stories": self.root / "stories",
            "data.knowledge": self.root / "knowledge.jsonl",
            "data.exclude_eval_stories": False,
            "teacher.epochs": 100,
            "teacher.batch_size": 8,
            "teacher.learning_rate": 0.01,
            "teacher.checkpoint_every": 100,
            "joint.epochs": 100,
            "joint.learning_rate": 0.01,
            "joint.evals_per_epoch": 0,
            "joint.checkpoint_every": 100,
            "decode.max_new_tokens": 12,
        }
        return [f"--config.{key}={value}" for key, value in (settings | (changes or {})).items()]

    def train(self, workdir, changes=None):
        return ["train", "--config=joint", f"--workdir={workdir}", *self.settings(changes)]

    def train_joint(self, workdir, changes=None):
        """A few steps on stories that come with events."""
        short = {
            "data.stories": self.root / "labelled",
            "data.knowledge": "",
            "joint.max_steps": 6,
        }
        return self.train(workdir, short | {"joint.checkpoint_every": 2} | (changes or {}))
