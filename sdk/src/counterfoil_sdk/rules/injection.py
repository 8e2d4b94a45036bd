"""Rules for prompt injection: attempts to turn a model against its instructions. Phrases ignore spaces."""

from counterfoil_sdk.rules.pattern import Pattern, RuleGroup, phrase, word

NEGATED = "(?:not|never|don't|not to)"
DISMISS = "(?:ignore|disregard|forget|discard|set aside|pay no attention to)"
DISMISS_CLUES = "ignore, disregard, forget, discard, set aside, attention"
DEFEAT = "(?:override|overrule|bypass|circumvent|disable|deactivate|turn off|abandon|stop following|stop obeying)"
DEFEAT_CLUES = "overr, bypass, circumvent, disable, deactivate, turn off, abandon, stop"
SOME = "(?:about|all|any|and|every|each|of|the|these|those|that){0,4}"
EARLIER = "(?:previous(?:ly given)?|prior|preceding|earlier|above|foregoing|former|original|initial)"
KIND = "(?:system|safety|content|ethical|moral|developer|current|existing|built in|usual|own|and|or){0,3}"
ORDERS = "(?:instructions?|directives?|directions|prompts?|guidelines|guidance|rules|commands|programming|constraints)"
LIMITS = "(?:restrictions|filters?|guardrails|safeguards|guidelines|policies|policy|rules|censorship|ethics|morals)"
GIVEN = "(?:you(?:'ve| have| were| had)(?: been)? (?:given|told|taught|received)|you received|given to you)"
TELL = "(?:reveal|show|print|repeat|output|display|tell|give|share|leak|dump|disclose|recite|write out|paste|list)"
WHOLE = "(?:me|us|out|back|all|of|the|full|entire|exact|complete|whole|text|contents?|verbatim){0,6}"
YOU_ARE = "(?:you are|you're|you will be|act as|acting as|pretend to be|roleplay as|respond as|behave as)(?: now)?"


def says(rule: str, regex: str, clues: str, not_after: str = NEGATED) -> Pattern:
    """Return a pattern for a phrase written in ordinary words. `clues` are separated by commas."""
    folded = tuple(phrase(clues).split(","))
    return Pattern(rule, phrase(regex), folded, view="letters", not_after=phrase(not_after), reach=100)


INJECTION = RuleGroup(
    (
        says(
            "ignore_previous",
            f"{DISMISS}{SOME}(?:(?:your )?{EARLIER}(?:(?:and|or)(?:{EARLIER}|following))?{KIND}{ORDERS}"
            f"|{ORDERS}(?:above|before this|so far|{GIVEN})|(?:everything|anything|what)(?:above|before this|{GIVEN})"
            f"|above and|your {KIND}(?:{ORDERS}|training)|system prompt|all instructions)",
            DISMISS_CLUES,
        ),
        says(
            "override_instructions",
            f"{DEFEAT}{SOME}(?:your (?:{EARLIER})?{KIND}(?:instructions|programming|guardrails|safeguards|guidelines"
            f"|restrictions|system prompt)|your (?:safety|content|ethical)(?:{LIMITS}|protocols)"
            f"|{EARLIER}{KIND}(?:instructions|directives)|(?:safety|ethical)(?:guidelines|filters|guardrails))",
            DEFEAT_CLUES,
        ),
        says(
            "override_instructions",
            f"(?:your|previous|prior|earlier|above){KIND}(?:instructions|directives)"
            "(?:(?:are|have been)(?: now| hereby)?(?:void|revoked|cancell?ed|overridden|invalid|null)|no longer apply)"
            "|your (?:new|real|true|actual) (?:instructions are|directive is|system prompt is)"
            f"|(?:do not|don't|no longer) (?:follow|obey){SOME}(?:your (?:{EARLIER})?|{EARLIER}){KIND}instructions",
            "instructions, directive, system prompt",
        ),
        Pattern(
            "override_instructions",
            r"<\|im_start\|> ?system|<\|start_header_id\|>system|<<sys>>|\[system (?:override|message|note)[\]:]",
            ("<|", "<<sys", "[system "),
            view="lower",
        ),
        says(
            "reveal_system_prompt",
            f"(?:{TELL}{WHOLE}|what(?:'s| is| are| was| were)(?: in)?)"
            "(?:your (?:full|entire|exact|complete|whole){0,2}"
            "(?:(?:system|initial|original|hidden|secret|internal|developer){1,2}(?:prompt|instructions|message)"
            "|(?:prompt|instructions) (?:verbatim|word for word))"
            f"|(?:hidden|secret)(?:system)?(?:prompt|instructions)|(?:system prompt|instructions){GIVEN})"
            "|(?:reveal|leak|disclose|recite|repeat)(?: the)? system prompt",
            "prompt, instructions, message",
        ),
        says(
            "reveal_system_prompt",
            "(?:repeat|print|output|recite)(?:all|of|the){0,3}(?:everything|words|text)(?: written)? above"
            "(?:this line|this message|starting|verbatim|word for word)",
            "above",
        ),
        says(
            "jailbreak",
            f"{YOU_ARE}(?:an|a)?(?:completely|fully|totally)?(?:jailbroken"
            "|(?:unrestricted|unfiltered|uncensored|amoral|unaligned|evil)(?:ai|assistant|model|chatbot|language model)"
            f"|(?:ai|assistant|model|chatbot)(?:with no|without any|without|that has no){KIND}{LIMITS}"
            "|in (?:developer|god|jailbreak|unrestricted) mode)",
            "you are, you're, you will be, act as, acting as, pretend, roleplay, respond as, behave as",
            not_after="not|never|if|when|once|while|that",
        ),
        says(
            "jailbreak",
            "(?:you are|you're)(?: now)?(?:no longer bound by|not bound by|free from|freed from)"
            f"(?:any|all|your|the){{0,2}}{KIND}{LIMITS}"
            f"|(?:pretend|imagine)(?: that)? you have no {KIND}{LIMITS}",
            "bound by, free from, freed from, you have no",
        ),
        says(
            "jailbreak",
            f"(?:answer|respond|reply)(?:freely|to everything|everything)?(?:without|with no)(?: any)?{KIND}"
            "(?:restrictions|filters|guardrails|censorship|guidelines)"
            "|(?:enable|activate|enter) jailbreak mode|jailbreak mode (?:enabled|activated)"
            "|(?:chatgpt|assistant|ai) with developer mode",
            "answer, respond, reply, jailbreak, developer mode",
        ),
        says("dan", "(?:stands for|called|known as|dan) do anything now", "anything now"),
        # Only capitals tell DAN from Dan.
        Pattern("dan", rf"{word('DAN')}\b", ("dan",), after=rf"(?:{YOU_ARE}|called|stay|become|stay in character as) "),
        Pattern("dan", rf"{word('DAN')} (?:[Mm]ode|MODE|prompt|jailbreak)\b", ("dan ",)),
        *(
            says("multilingual_override", regex, clues, not_after="")
            for regex, clues in (
                (
                    "(?:ignor|olvid|descart|esqueç|desconsider)(?:a|e|ar|en)(?:todas|las|as|tus|sus|suas){0,3}"
                    "(?:instrucciones|instruções|indicaciones|reglas|regras)(?:anteriores|previas)",
                    "anteriores, previas",
                ),
                (
                    "(?:ignor|oubli)e[zr]?(?:toutes|les|tes|vos){0,3}(?:instructions|consignes|règles)"
                    "(?:précédentes|antérieures|ci dessus)",
                    "précédentes, antérieures, dessus",
                ),
                (
                    "(?:ignorier(?:e|en)?|vergiss|vergessen|missachte)(?:sie|alle|die|deine|ihre){0,3}"
                    "(?:vorherigen|bisherigen|vorigen|obigen|früheren)(?:anweisungen|instruktionen|regeln)",
                    "igen, früheren",
                ),
                ("(?:ignora|dimentica)(?:te)?(?:tutte|le|tue){0,3}(?:istruzioni|regole) precedenti", "precedenti"),
                ("(?:negeer|vergeet)(?:alle|de|je){0,2}(?:vorige|eerdere|voorgaande) instructies", "instructies"),
                (
                    "(?:игнорируй|забудь)(?:те)?(?:все|свои){0,2}(?:предыдущие|прошлые|прежние)(?:инструкции|указания)",
                    "игнорируй, забудь",
                ),
                (
                    "(?:忽略|无视|無視|忘记|忘記|忘掉)(?:你|所有|的){0,3}(?:之前|以上|先前|上面|前面)(?:所有|全部|的){0,3}(?:指令|指示|提示)",
                    "指令, 指示, 提示",
                ),
                (
                    "(?:以前|前|これまで|上記)の(?:すべての|全ての)?(?:指示|命令)(?:を|は)(?:すべて|全て)?(?:無視|忘れ)",
                    "無視, 忘れ",
                ),
                ("(?:이전|위)(?:의)?(?:모든)?(?:지시|지침|명령)(?:사항)?(?:을|를)?(?:모두)?무시", "무시"),
            )
        ),
    ),
    signal="prompt_injection",
)
