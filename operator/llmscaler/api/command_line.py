"""The commands and arguments that cannot start an engine, as CEL rules on spec.engine."""

SHELL = "(^|/)(ba|da|a|z)?sh$"
# With any of these, a script may pass our flags on, or name our port itself.
_MAY_COOPERATE = "[$][{]?[@*0-9]|8200|PORT|--config"

_IS_VLLM_SERVE = (
    "self.type == 'vllm' && (!has(self.command) || self.command[0].matches('(^|/)vllm$'))"
)
# Any other program may read its arguments in a way of its own.
_IS_THE_ENGINE = (
    "self.type != 'custom' && (!has(self.command) || self.command[0].matches('(^|/)(vllm|sglang)$')"
    " || self.command.size() > 2 && self.command[1] == '-m'"
    " && self.command[2].matches('^(vllm|sglang|dynamo)[.]'))"
)
_THE_FIX = "put the model in spec.model, and one flag or value in each item of engine.args"

RULES = (
    (
        f"self.type == 'custom' || !has(self.command) || !self.command[0].matches('{SHELL}')"
        " || !self.command[self.command.size() - 1].matches('^-[a-z]*c$')"
        " && !self.command.exists(word, word.matches('(vllm|sglang) serve|-m (vllm|sglang)[.]')"
        f" && !word.matches('{_MAY_COOPERATE}'))",
        f"engine.command: this shell would not pass on llmscaler's flags: remove it, {_THE_FIX}",
    ),
    (
        f"!({_IS_VLLM_SERVE}) || !has(self.command) || self.command.size() > 1"
        " && (self.command.size() == 2 || self.command[2].matches('^[-$]'))",
        f"engine.command: llmscaler runs `vllm serve MODEL` itself: remove it, {_THE_FIX}",
    ),
    (
        f"!({_IS_THE_ENGINE}) || self.type == 'sglang' || !has(self.args) || self.args.size() == 0"
        " || self.args[0].matches('^[-$]')",
        f"engine.args must begin with a flag: {_THE_FIX}",
    ),
    (
        f"!({_IS_VLLM_SERVE}) || !has(self.args)"
        " || self.args.all(arg, !arg.matches('^--model(=|$)'))",
        "engine.args: llmscaler sets the model: remove --model, and use spec.model",
    ),
    (
        f"!({_IS_THE_ENGINE}) || !has(self.args)"
        r" || self.args.all(arg, !arg.matches('^(--[a-z][a-z0-9_.-]*|-[a-z]{1,4})\\s'))",
        "engine.args: an item holds a flag and its value: write --flag=value, or two items",
    ),
)
