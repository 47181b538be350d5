#!/bin/sh
# Runs lm-evaluation-harness against `minimax-jax serve`. It needs `pip install "lm-eval[api]"`.
#
#     sh examples/evaluate.sh generate gsm8k
#     TOKENIZER=m2 sh examples/evaluate.sh score hellaswag --limit 100
#
# Further arguments go to lm_eval. docs/serving.md lists the variables.
set -eu
if [ $# -lt 2 ] || { [ "$1" != generate ] && [ "$1" != score ]; }; then
    echo "usage: evaluate.sh generate|score TASKS [lm_eval arguments]" >&2
    exit 2
fi
kind=$1 tasks=$2 url=${URL:-http://127.0.0.1:8000}
shift 2

name=$(curl --silent --show-error --fail --header "Authorization: Bearer ${OPENAI_API_KEY:-}" "$url/v1/models" |
    python3 -c 'import json, sys; print(json.load(sys.stdin)["data"][0]["id"])')
# The harness would otherwise cut prompts to 2,048 tokens, and give up on a reply after five minutes.
common="model=$name,num_concurrent=${CONCURRENCY:-64},max_length=1000000,timeout=86400"

if [ "$kind" = score ]; then
    exec lm_eval --model local-completions --tasks "$tasks" \
        --model_args "$common,base_url=$url/v1/completions,tokenizer=${TOKENIZER:-$name}" "$@"
fi
# Only the content is marked. The task's own stop strings are dropped, because they would also end the reasoning.
sampling="\"temperature\": ${TEMPERATURE:-1.0}, \"top_p\": 0.95, \"max_gen_toks\": ${MAX_TOKENS:-32768}"
exec lm_eval --model local-chat-completions --tasks "$tasks" --apply_chat_template \
    --model_args "$common,base_url=$url/v1/chat/completions" --gen_kwargs "{$sampling, \"until\": []}" "$@"
