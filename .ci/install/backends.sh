#!/bin/sh
# Fetches the real vocabularies on which the tokenizer is tested. Their models' licences
# may cover them, so they are never committed.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$STEPCHECK_TOOLS/tokenizers"
cd "$STEPCHECK_TOOLS/tokenizers"

for model in openai-community/gpt2 FacebookAI/roberta-base HuggingFaceTB/SmolLM2-135M-Instruct; do
	file=$(basename "$model").json
	[ -s "$file" ] && continue
	curl -fsSL --retry 3 -o "$file.part" "${HF_ENDPOINT:-https://huggingface.co}/$model/resolve/main/tokenizer.json"
	mv "$file.part" "$file"
done

# Mistral 7B's SentencePiece vocabulary, from the package in which its makers publish it.
if [ ! -s mistral-7b.json ]; then
	python3 -m pip install --quiet --no-deps --upgrade --target mistral mistral-common==1.13.1
	python3 "$here/../../cmd/stepload/internal/prompt/testdata/from_sentencepiece.py" \
		mistral/mistral_common/data/tokenizer.model.v1 >mistral-7b.json.part
	mv mistral-7b.json.part mistral-7b.json
	rm -r mistral
fi
