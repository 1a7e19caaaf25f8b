"""Print a SentencePiece BPE model as the tokenizer.json that Llama 2 and Mistral 7B ship."""

import json
import sys

from sentencepiece import SentencePieceProcessor

model = SentencePieceProcessor(model_file=sys.argv[1])
vocab = {model.id_to_piece(i): i for i in range(model.get_piece_size())}
# SentencePiece joins the two neighbours whose union has the best score.
ranked = sorted(vocab, key=lambda piece: -model.get_score(vocab[piece]))
halves = [(piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece))]
flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")

json.dump(
    {
        "version": "1.0",
        "added_tokens": [{"id": vocab[text], "content": text, **flags} for text in ("<unk>", "<s>", "</s>")],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, bos, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [vocab["<s>"]], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocab,
            "merges": [f"{left} {right}" for left, right in halves if left in vocab and right in vocab],
        },
    },
    sys.stdout,
)
