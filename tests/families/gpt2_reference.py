"""transformers' side of the checks on GPT-2."""

import jax
import numpy as np
import torch
import transformers

from ceg_jax.baselines.gpt2.family import Gpt2Family
from ceg_jax.decoding.writer import Devices
from ceg_jax.devices import sharding


class Pair:
    """Our model and transformers', with the causal mask."""

    def __init__(self, name):
        self.spec = Gpt2Family.create(Gpt2Family.Options(str(name), "causal"), [])
        self.params = self.spec.initial_params(44)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.GPT2LMHeadModel.from_pretrained(name).eval()
        self.start, rows = self.model.config.vocab_size, self.model.transformer.wte.weight.data
        self.model.resize_token_embeddings(self.start + 2, mean_resizing=False)
        self.model.transformer.wte.weight.data[self.start :] = rows.mean(dim=0)

    def prompt(self, story, ending=()):
        end = self.tokenizer.eos_token_id
        context = [token for sentence in story.context for token in (*self.tokenizer.encode(" " + sentence), end)]
        ids = torch.tensor([[*context, self.start, *ending]])
        positions = torch.tensor([[*range(len(context)), *range(len(ending) + 1)]])
        return {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}

    def logits(self, story):
        batch = self.spec.packer(self.spec.examples([story]), 1).batch(np.arange(1))
        ending = self.tokenizer.encode(" " + story.ending)
        theirs = self.model(**self.prompt(story, ending)).logits[0, -len(ending) - 1 :].detach().numpy()
        return np.asarray(jax.jit(self.spec.logits)(self.params, batch))[0, : len(theirs)], theirs

    def endings(self, stories, options):
        writer = self.spec.writer(Devices(self.params, sharding.local_mesh()), options, len(stories))
        theirs = []
        for prompt in map(self.prompt, stories):
            written = self.model.generate(
                **prompt,
                num_beams=options.beams,
                max_new_tokens=options.max_new_tokens,
                min_new_tokens=1,
                suppress_tokens=[self.start, self.start + 1],
                pad_token_id=self.start + 1,
            )[0, prompt["input_ids"].shape[1] :]
            theirs.append(self.tokenizer.decode(written, skip_special_tokens=True).strip())
        return [only.ending for [only], _ in writer.write(stories, [options])], theirs
