"""What a model server's error means, by its status and its words."""

import re

from megaflow.schemas.rollouts import Cause, StopReason

_CONTEXT = r"context[ _-](length|window|size|limit)"

OVERFLOW = re.compile(
    "|".join(
        (
            rf"{_CONTEXT}[ _](is |was )?(exceed|overflow|only)|contextwindowexceeded",  # OpenAI, LiteLLM, MiniMax
            rf"(exceed|(longer|larger|greater) than|too (long|large) for|does not fit).{{0,40}}{_CONTEXT}",  # llama.cpp
            r"maximum (context|model|prompt) length|maximum context (window|size|limit)",  # vLLM, DeepSeek, Mistral
            r"(input|prompt) (length|token count).{0,40}exceeds? the (maximum|limit|max_model_len)",  # SGLang, Gemini
            r"prompt length.{0,40}exceeds|prompt exceeds max|prompt ?超长",  # vLLM's Responses, GLM
            r"(prompt|input) (is )?too long",  # Anthropic, Bedrock, Ollama
            r"max_tokens must be at least 1, got (0|-\d)",  # vLLM, when it works out the room that is left
            r"range of input length should be|total message token length exceed",  # DashScope
            r"`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # TGI
            r"input tokens exceed|exceeded model token limit|reduce the length of the messages",  # OpenAI, Kimi, Groq
        )
    ),
    re.I,
)
"""Whole phrases, because an error may quote the prompt or name the context for another reason."""

OVERLOAD = re.compile(r"rate[ _]limit[ _](exceeded|reached)|tokens per min|context size has been exceeded", re.I)
"""The last is llama.cpp's for a cache that other calls have filled."""

BAD_ACCOUNT = re.compile(r"API key not valid|API_KEY_INVALID|Arrearage|credit balance is too low", re.I)
"""Gemini, DashScope and Anthropic say these with a 400."""

FILTERED = re.compile(
    r"data may contain inappropriate content|content exists risk|content management policy|可能包含不安全或敏感内容",
    re.I,
)
"""DashScope, DeepSeek, Azure and GLM answer with an error when their content filter stops a prompt or a reply."""

UNKNOWN_MODEL = re.compile(r"model_not_found|(invalid|unknown) model|model.{0,200}(not found|not exist)", re.I)


def cause_of(status: int, text: str) -> Cause | StopReason:
    if status in (401, 402, 403) or BAD_ACCOUNT.search(text):
        return Cause.MODEL_UNAUTHORIZED
    if status in (408, 409, 429) or OVERLOAD.search(text):
        return Cause.MODEL_UNAVAILABLE
    if FILTERED.search(text):
        return Cause.MODEL_REJECTED
    if OVERFLOW.search(text):
        return StopReason.CONTEXT_OVERFLOW
    if status >= 499:
        return Cause.MODEL_UNAVAILABLE
    return Cause.MODEL_NOT_FOUND if status == 404 or UNKNOWN_MODEL.search(text) else Cause.MODEL_REJECTED
