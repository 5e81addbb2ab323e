"""Why a run was cut short, though nothing failed: a refusal, a safety block or a limit."""

REASONS = {
    "refusal": "the model refused",
    "safety": "a safety filter blocked the exchange",
    "max_tokens": "the answer reached the limit on tokens",
    "context_window": "the model's context window was full",
    "malformed_call": "the model made a call that could not be read",
    "max_turns": "the run reached its limit on turns",
    "output_token_budget": "the run used up its budget of output tokens",
    "cost_budget": "the run used up its budget of cost",
    "loop": "the run was ended because it went in circles",
    "no_output": "the model gave no output",
    "incomplete": "the provider ended the answer before it was complete",
}
"""By stop cause. They are fixed words, so any view may show them."""

_WORDS = {
    "refusal": "refusal",
    "safety": """content_filter safety recitation blocklist prohibited_content spii model_armor
        jailbreak image_safety image_prohibited_content image_recitation guardrail_intervened
        prompt_blocked language escalation sensitive bio_policy cyber_policy moderation_blocked
        content_policy_violation image_content_policy_violation misalignment_policy_violation""",
    "max_tokens": "max_tokens length max_output_tokens",
    "context_window": "model_context_window_exceeded model_length",
    "malformed_call": "malformed_function_call unexpected_tool_call",
    "max_turns": "max_tool_calls too_many_tool_calls max_messages",
    "incomplete": """incomplete cancelled other image_other no_image malformed_response
        missing_thought_signature pup_limited_disabled reasoning_deadline_exceeded server_timeout
        insufficient_system_resource""",
}
_CAUSES = {word: cause for cause, words in _WORDS.items() for word in words.split()}


def cause_of(stop: str | None) -> str | None:
    """The stop cause that a provider's own word stands for. None for an ordinary end."""
    return _CAUSES.get(stop.lower()) if stop else None
