"""IE+GA, T-CVAE and GRF's subgraphs as plain loops over one story, written from their equations."""

import collections

import numpy as np
from scipy.special import expit, log_softmax, softmax

from ceg_jax.data.lemmas import lemma


def dense(layer, x):
    return x @ layer["kernel"] + layer.get("bias", 0)


def lstm_stack(stack, state, word, fed=()):
    new, x = [], word
    for number, (hidden, cell) in enumerate(state):
        layer, recurrent = stack[str(number)], np.concatenate([() if number else fed, hidden])
        write, keep, value, show = np.split(dense(layer["input"], x) + dense(layer["recurrent"], recurrent), 4)
        cell = expit(keep) * cell + expit(write) * np.tanh(value)
        new.append((x := expit(show) * np.tanh(cell), cell))
    return new


def iega_nats(spec, p, story):
    """Of each sentence after the first."""
    tokenizer, words, width = spec.tokenizer, p["embedding"], spec.options.width

    def graph_vector(word):
        triples = [triple for triple in spec.conceptnet["triples"] if triple[0] == tokenizer.id_of_word(lemma(word))]
        ends = np.array([np.concatenate([words[head], words[tail]]) for head, _, tail in triples])
        scores = [
            dense(p["of_relation"], p["relations"][t[1]]) @ np.tanh(dense(p["of_ends"], e))
            for t, e in zip(triples, ends, strict=True)
        ]
        return softmax(scores) @ ends if triples else np.zeros(2 * words.shape[1])

    state, memory, nats = [(np.zeros(width), np.zeros(width))] * spec.options.layers, [], []
    for token in (*tokenizer.encode([story.context[0]])[0], tokenizer.end):
        state = lstm_stack(p["encoder"], state, words[token])
        memory.append(state[-1][0])
    for before, sentence in zip(story.context, (*story.context[1:], story.ending), strict=True):
        vectors = np.array([*map(graph_vector, tokenizer.words(before)), np.zeros(2 * words.shape[1])])
        [ids], states, memory, output = tokenizer.encode([sentence]), np.array(memory), [], np.zeros(width)
        nats.append(0)
        for token, target in zip([tokenizer.start, *ids], [*ids, tokenizer.end], strict=True):
            state = lstm_stack(p["decoder"], state, words[token], output)
            s = state[-1][0]
            of_states = softmax(states @ dense(p["state_query"], s)) @ states
            of_graph = softmax(vectors @ dense(p["graph_query"], s)) @ dense(p["graph_value"], vectors)
            parts = dense(p["with_graph"], np.r_[s, of_graph]), dense(p["with_states"], np.r_[s, of_states])
            memory.append(output := dense(p["combine"], np.concatenate(parts)))
            nats[-1] -= log_softmax(dense(p["output"], output))[target]
    return nats


def tcvae_terms(spec, p, story, target, noise=None):
    """The target sentence's nats, and the KL. Without noise, the latent is the prior's mean."""
    tokenizer, heads, side = spec.tokenizer, spec.options.heads, p["sentences"].shape[1]
    sentences = [[tokenizer.start, *ids, tokenizer.end] for ids in tokenizer.encode([*story.context, story.ending])]

    def position(n):
        waves = [(np.cos if i % 2 else np.sin)(n / 10_000 ** (2 * (i // 2) / side)) for i in range(side)]
        return np.array(waves) * np.sqrt(side) * (n > 0)

    def attention(w, query, seen, scale):
        parts = (
            np.split(dense(w[name], x), heads, -1) for name, x in (("query", query), ("key", seen), ("value", seen))
        )
        return dense(w["output"], np.concatenate([softmax(k @ q / scale) @ v for q, k, v in zip(*parts, strict=True)]))

    def normed(w, x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-8) * w["scale"] + w["bias"]

    def stack(x, sees, norms):
        for layer in p["layers"].values():
            read = [attention(layer["attention"], x[n], x[sees(n)], np.sqrt(x.shape[1] / heads)) for n in range(len(x))]
            x = normed(layer[norms]["attention"], x + read)
            x = normed(layer[norms]["feed_forward"], x + dense(layer["down"], dense(layer["up"], x).clip(0)))
        return x

    def pool(states):
        return attention(p["pool"], p["pool"]["vector"], states, np.sqrt(states.shape[1]))

    inputs = [
        np.r_[p["embedding"][token], p["sentences"][number - len(sentences)], position(n)]
        for number, ids in enumerate(sentences)
        for n, token in enumerate(ids)
    ]
    x, context = (
        dense(p["input"], np.array(inputs)),
        np.array([n != target for n, ids in enumerate(sentences) for _ in ids]),
    )
    states = stack(x, lambda n: context | (~context[n] & (np.arange(len(x)) <= n)), "norms")
    everything = stack(x, lambda n: slice(None), "posterior_norms" if spec.options.follows == "code" else "norms")
    mean_p, log_p = np.split(
        dense(p["prior"]["output"], np.tanh(dense(p["prior"]["hidden"], pool(states[context])))), 2
    )
    mean_q, log_q = np.split(dense(p["posterior"], pool(everything)), 2)
    z = mean_p if noise is None else mean_q + np.exp(log_q / 2) * noise
    nats = -sum(
        log_softmax(dense(p["output"], np.tanh(dense(p["combine"], np.r_[state, z]))))[token]
        for state, token in zip(states[~context], sentences[target][1:], strict=False)
    )
    return nats, np.sum((log_p - log_q) / 2 + (np.exp(log_q) + (mean_q - mean_p) ** 2) / (2 * np.exp(log_p)) - 0.5)


def subgraph(triples, sources, hops=2):
    """The nodes, and each one's incoming (head, relation)."""
    edges, incoming = collections.defaultdict(list), collections.defaultdict(list)
    for head, relation, tail in triples:
        edges[head].append((relation, tail))
    nodes = frontier = list(sources)
    for _ in range(hops):
        counts = collections.Counter()
        for head in frontier:
            for relation, tail in edges[head]:
                if tail not in nodes:
                    counts[tail] += 1
                    incoming[tail].append((head, relation))
        frontier = sorted(counts, key=lambda tail: (-counts[tail], tail))[:100]
        nodes = nodes + frontier
    kept, room = [], 800
    for node in nodes:
        kept.append(incoming[node][: min(5, room)])
        room -= len(kept[-1])
    return nodes, kept
