def get_config():
    return {
        "model": {"family": "seq2seq", "width": 4, "word_width": 4, "layers": 1, "dropout": 0.0},
        "data": {"stories": "stories"},
        "joint": {"epochs": 2, "learning_rate": 0.01, "evals_per_epoch": 0},
        "decode": {"max_new_tokens": 4},
    }
