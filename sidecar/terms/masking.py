"""Masks the tokens, keys and passwords in a command line, which is stored and shown with a run."""

import re
from collections.abc import Iterable

MASK = "***"

# Names are matched in snake case. `max_tokens`, `key_dim` and `token_file` name no secret.
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|creds|auth|authorization|cookie"
    r"|signature|webhook|webhook_url|dsn|connection_string|key_id|(api|access|secret|private)key"
    r"|(^|_)(key|pass|pw|pwd|pat|sig|jwt|bearer))(_?\d+|_value)?$"
)
_HARMLESS_NAME = re.compile(r"(^|_)(pad|eos|bos|unk|mask|sep|cls|per|sort|text|label)_(token|key)$")
_FLAG = re.compile(r"--[\w.-]+(=.*)?|-[a-zA-Z][a-z_-]*", re.DOTALL)
_VALUE = r"""\*{3}(?!\w)|\\?"[^"]*"|'[^']*'|[^\s"';&|]+"""
# NAME=value, "name": "value" and --name value, within a script, a URL or JSON.
_NAME = re.compile(r"""(?<![\w.-])(?:([\w.-]+)\\?["']?\s*[=:]\s*|(-[\w.-]+)\s+(?!--))""")
_NAMED_VALUE = re.compile(rf"(?:(?i:bearer|basic|token) +)?(?:{_VALUE})")
_SECRETS = re.compile(
    r"(://[^\s/:@]*:)(?!\d+/)\S{1,1000}(?=@[\w\[])"  # https://user:password@host
    r"|(://)(?!git@)[^\s/:@]+(?=@)"  # https://token@host
    r"|(\b(?i:bearer) +|\bwandb login +(?:--\S+ +)*|hooks\.slack\.com/)[^\s\"';&|]+"
    r"|\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_|AKIA|eyJ)"
    r"(?=[\w.-]{0,200}[A-Z0-9])[\w.-]{16,}"
)


def mask_command(words: Iterable[str]) -> list[str]:
    """The words of a command, with each secret replaced by `***`."""
    masked, before = [], ""
    for word in words:
        name, equals, value = word.partition("=")
        is_script = re.fullmatch(r"-[a-z]*c", before)  # sh -c 'TOKEN=x python train.py'
        if re.fullmatch(r"-[\w.-]+", before) and _is_secret(before) and not _FLAG.fullmatch(word):
            masked.append(MASK)
        elif value and not is_script and re.fullmatch(r"[\w.+~/-]+", name) and _is_secret(name):
            masked.append(name + equals + MASK)
        else:
            masked.append(_mask_text(word))
        before = word
    return masked


def _is_secret(name: str) -> bool:
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()[-100:]
    return bool(_SECRET_NAME.search(snake)) and not _HARMLESS_NAME.search(snake)


def _mask_text(text: str) -> str:
    """Masks the secrets within one word, which may be a whole script."""
    text = _SECRETS.sub(lambda found: "".join(found.groups("")) + MASK, text)
    kept, end = [], 0
    for name in _NAME.finditer(text):
        if name.start() < end or not _is_secret(name[1] or name[2]):
            continue
        if value := _NAMED_VALUE.match(text, name.end()):
            kept += [text[end : name.end()], MASK]
            end = value.end()
    return "".join(kept) + text[end:]
