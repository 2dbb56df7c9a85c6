"""CEG: one shared encoder, an inference decoder that writes events, and a generation decoder that writes the ending."""

import math
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ceg_jax.batching.packing import Labels, Layout, Tokens
from ceg_jax.ceg import selection
from ceg_jax.ceg.batch import Batch
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.nn.bart import Decoder, Encoder, States, concatenate
from ceg_jax.nn.layers import INITIAL_WEIGHTS
from ceg_jax.nn.loss import Losses, Term, labelled_logits, smoothed_loss
from ceg_jax.settings import Compute
from ceg_jax.storage.tensors import Params


class CEG(nn.Module):
    """The teacher is this model without the generation decoder, and memory `none` leaves out the inference decoder."""

    config: ModelConfig

    def setup(self) -> None:
        table = (self.config.bart.vocab_size, self.config.bart.d_model)
        self.embedding = self.param("embedding", INITIAL_WEIGHTS, table)
        self.encoder = Encoder(self.config)
        if self.config.writes_events:
            self.inference_decoder = Decoder(self.config)
        if self.config.writes_endings:
            self.generation_decoder = Decoder(self.config)
            self.generation_output = self.param("generation_output", INITIAL_WEIGHTS, table)
        if self.config.method.keep_events:
            self.event_scorer = self.param("event_scorer", nn.initializers.zeros, table[1:])

    def __call__(self, batch: Batch, *, train: bool = False) -> Losses:
        terms = self.loss(batch, train=train)
        return Losses(terms, {name: self.config.loss_weights[name] for name in terms})

    def loss(self, batch: Batch, *, train: bool = False) -> dict[str, Term]:
        return loss_terms(self.logits(batch, train=train), batch, self.config.method.label_smoothing if train else 0)

    def logits(self, batch: Batch, *, train: bool = False) -> tuple[Array | None, Array | None]:
        """Returns the events' and the ending's logits at their labelled slots: [packs, labels, vocabulary]."""
        events = event_logits = ending_logits = None
        context = self.encoder(self.embed(batch.context), train)
        if batch.events is not None and batch.event_labels is not None:
            events = self.inference_decoder(self.embed(batch.events), context, train)
            event_logits = labelled_logits(events.vectors, batch.event_labels, self.embedding, self.config.compute)
        if batch.ending is not None and batch.ending_labels is not None:
            if batch.event_texts is not None:
                events = self.embed(batch.event_texts)
            ending = self.generation_decoder(self.embed(batch.ending), self.memory(context, events, train), train)
            ending_logits = labelled_logits(
                ending.vectors, batch.ending_labels, self.generation_output, self.config.compute
            )
        return event_logits, ending_logits

    def memory(self, context: States, events: States | None, train: bool = False) -> States:
        """The generation decoder attends to the context, and to each event after a pass through the encoder.

        `events` is the inference decoder's last states over each prompt and event, so the ending's loss trains that
        decoder too. With memory `text` it is the embeddings of the events' tokens.
        """
        if events is None:
            return context
        encoded, method = self.encoder(events, train), self.config.method
        if train and method.event_dropout:
            encoded = selection.without_some(encoded, self.make_rng("dropout"), method.event_dropout)
        if method.keep_events:
            key = self.make_rng("dropout") if train else None
            encoded = selection.best(encoded, self.event_scorer, method.keep_events, key)
            context = selection.with_bias(context, jnp.zeros(context.layout.stories.shape))
        return concatenate(context, encoded)

    def embed(self, tokens: Tokens) -> States:
        return States(embed(self.embedding, tokens.ids, self.config), tokens.layout)


def loss_terms(logits: tuple[Array | None, Array | None], batch: Batch, smoothing: float = 0) -> dict[str, Term]:
    parts = zip(("event", "ending"), logits, (batch.event_labels, batch.ending_labels), strict=True)
    return {
        name: smoothed_loss(own, labels.targets, smoothing) for name, own, labels in parts if own is not None and labels
    }


def embed(table: Array, ids: Array, config: ModelConfig) -> Array:
    vectors = jnp.take(table, ids, axis=0, mode="clip")
    return vectors * math.sqrt(config.bart.d_model) if config.bart.scale_embedding else vectors


def random_params(config: ModelConfig, key: Array) -> Params:
    slot = jnp.zeros((1, 1, 1), jnp.int32)
    tokens, labels = Tokens(slot, Layout(slot, slot, slot)), Labels(slot[0], slot[0])
    batch = Batch(tokens)
    if config.writes_events:
        batch = batch.replace(events=tokens, event_labels=labels)
    if config.writes_endings:
        batch = batch.replace(ending=tokens, ending_labels=labels)
    return CEG(config).init(key, batch)["params"]


def param_shapes(config: ModelConfig) -> Params:
    """A run asks many times, and JAX keeps the trace."""
    initialise = jax.jit(random_params, static_argnums=0)
    return initialise.eval_shape(replace(config, compute=Compute()), jax.eval_shape(jax.random.key, 0))
