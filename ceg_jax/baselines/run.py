"""A run of a baseline, or of a user's own family. It prepares nothing, so the joint stage is its only one."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from ceg_jax.baselines.simple import SimpleFamily, ending_log_probs
from ceg_jax.data.cache import Arrays
from ceg_jax.data.graphs import graph_fingerprint, read_graph
from ceg_jax.errors import UserError
from ceg_jax.family.registry import SHIPPED_FAMILIES, family_named, name_of
from ceg_jax.family.run import Run
from ceg_jax.family.saved import load_spec
from ceg_jax.nn.loss import Term
from ceg_jax.storage.hub import locate_model
from ceg_jax.storage.run_folder import RunFolder
from ceg_jax.storage.tensors import Params


class BaselineRun(Run):
    @property
    def family(self) -> type[SimpleFamily]:
        return cast(type[SimpleFamily], family_named(self.settings.model.family))

    @cached_property
    def spec(self) -> SimpleFamily:
        settings, model = self.settings, self.settings.model
        spec = (
            self._continuing() if settings.joint.init else self.family.create(settings.options, self.stories["train"])
        )
        spec = replace(spec, dropout=model.dropout, compute=model.compute, provenance={"sample": self.source.is_sample})
        spec.check(self.all_stories)
        if not settings.joint.init:
            spec.check_start()
        keeps_its_graph = spec.conceptnet and not settings.data.graph
        return replace(spec, conceptnet=self._graph(spec)) if spec.owns("data.graph") and not keeps_its_graph else spec

    def check(self, *, estimate: bool = False) -> None:
        """Traces each method once, so that a mistake in it does not wait for the first dev pass, or for the save."""
        spec, story = self.spec, self.stories["train"][0]
        shapes, name = spec.param_shapes(), type(spec).__name__
        keys = [getattr(key, "key", None) for path, _ in jax.tree.leaves_with_path(shapes) for key in path]
        if not isinstance(shapes, dict) or not all(isinstance(key, str) and "/" not in key for key in keys):
            raise UserError(f"{name}.init must return nested dicts of arrays, under names without a slash.")
        terms = jax.eval_shape(spec.loss, shapes, spec.packer(spec.examples([story]), 1).batch(np.arange(1)), None)
        if not isinstance(terms, dict) or not all(isinstance(term, Term) for term in terms.values()):
            raise UserError(f'{name}.loss must return a dict of terms, such as {{"ending": token_loss(...)}}.')
        tokens = jnp.zeros((1, 1, 1), jnp.int32)
        reading = spec.reading([story], spec.pairs([story]).contexts, np.zeros((1, 1), np.int64))
        jax.eval_shape(partial(ending_log_probs, spec=spec), shapes, reading, tokens, tokens)

    def initial_params(self, folder: RunFolder, start: Params | None) -> Params:
        return start or self.spec.initial_params(self.settings.seed)

    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints() | (
            {"data.graph": graph_fingerprint(self.spec.conceptnet)} if self.spec.conceptnet else {}
        )

    def starting_points(self) -> dict[str, Callable[[], str]]:
        return {} if self.settings.joint.init else self.spec.starting_points()

    @classmethod
    def ignored_keys(cls, values: Mapping[str, Any], labelled: bool) -> list[str]:
        family = cast(type[SimpleFamily], family_named(values["model.family"]))
        is_random = values["decode.samples"] or family.for_writing is not SimpleFamily.for_writing
        from_init = ["model.pretrained", "model.vocabulary", "model.word_vectors"] if values["joint.init"] else []
        return from_init if is_random else [*from_init, "decode.seed"]

    def effect_of(self, key: str) -> Any:
        if key == "model.vocabulary":
            return len(self.family.create(self.settings.options, self.stories["train"]).tokenizer)
        return super().effect_of(key)

    def _continuing(self) -> SimpleFamily:
        family, settings = self.family, self.settings
        start = load_spec(locate_model(settings.joint.init))
        may_extend = (
            issubclass(family, type(start)) and name_of(family) not in SHIPPED_FAMILIES
        )  # a user's own subclass
        if not (isinstance(start, SimpleFamily) and (type(start) is family or may_extend)):
            raise UserError(f"joint.init is a model of {name_of(type(start))}, and model.family is {name_of(family)}.")
        spec = family(**vars(start) | {"options": settings.options})
        if spec.param_shapes() != start.param_shapes():
            raise UserError(f"joint.init has other sizes than the model.* keys give: {asdict(start.options)}.")
        return spec

    def _graph(self, spec: SimpleFamily) -> Arrays:
        """A model keeps the part that it can use, so it needs no graph once it is saved."""
        name = self.settings.data.graph
        if not name and not self.source.is_sample:
            raise UserError(
                f"{self.settings.model.family} needs ConceptNet, and the bundled sample has too few edges for "
                f"{self.source.name}. Set data.graph to assertions.csv.gz, or to `sample` if that will do."
            )
        graph = spec.usable_part(read_graph(name or "sample"), [*self.stories["train"], *self.stories["dev"]])
        if not len(graph["triples"]):
            raise UserError(f"No edge of {name or 'the sample graph'} joins two words that this model can use.")
        return graph
