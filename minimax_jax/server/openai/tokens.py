"""`/tokenize` and `/detokenize`, as vLLM has them."""

from pydantic import Field

from minimax_jax.errors import check_token_ids
from minimax_jax.server.errors import ApiError
from minimax_jax.server.fields import Body, Json, Messages
from minimax_jax.server.handler import Handler
from minimax_jax.server.jobs import Update
from minimax_jax.server.openai.protocol import ChatBody


class TokenizeBody(ChatBody):
    """It takes all that a chat does. The models' prompts have no special token added, whatever is asked."""

    harmless = {*ChatBody.harmless, "add_special_tokens"}
    messages: Messages = []
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)


class TokenizeHandler(Handler):
    body: TokenizeBody

    def whole(self, updates: list[Update]) -> Json:
        body, tokenizer, longest = self.body, self.backend.requests.need_tokenizer(), self.backend.max_model_len
        if (body.prompt is None) != bool(body.messages):
            raise ApiError(400, "Give exactly one of prompt and messages.", param="prompt")
        tokenizer.check_size("The prompt", body.prompt or "", longest)
        tokens = body.chat().encode(self.backend) if body.prompt is None else tokenizer.encode(body.prompt)
        spelled = list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": longest, "tokens": tokens, "token_strs": spelled}


class DetokenizeHandler(Handler):
    def whole(self, updates: list[Update]) -> Json:
        requests, tokens = self.backend.requests, self.body.tokens
        check_token_ids("tokens", tokens or [0], ndim=1, vocab_size=requests.vocabulary.size)
        return {"prompt": requests.need_tokenizer().decode(tokens)}
