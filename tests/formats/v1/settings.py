def get_config():
    return {
        "model": {"pretrained": "bart", "relations": "relations.jsonl"},
        "data": {"stories": "stories", "knowledge": "knowledge.jsonl", "exclude_eval_stories": False},
        "teacher": {"learning_rate": 0.01},
        "joint": {"epochs": 4, "learning_rate": 0.01, "evals_per_epoch": 1},
        "decode": {"max_new_tokens": 4},
    }
