"""What a question's wording says: which words carry its subject, its language, and what kind of answer it asks for."""

import re
from typing import Literal

from gemlet.documents.retrieval.terms import UNSPACED, fold, terms

Language = Literal["en", "zh"]  # stand for all languages written with spaces, and all written without

_ENGLISH = (
    "a about according after also am an and another any are as at based be been before being by called can could did "
    "do does during each else example explain for from give had has have he her here him his how i if in into is "
    "it its kind list long many may me more most much must my name no not of often on one or other our please "
    "s say says said shall she should so some soon sure t tell than that the their them then there these they "
    "this those to type us was we were what when where which who whom whose why "
    "will with would yes you your answer document text"
)
_FUNCTION_TERMS = frozenset(terms(_ENGLISH))
_CHINESE = re.compile(
    "为什么|什么时候|什么样|什么|怎么样|怎么|怎样|如何|多长时间|多少|多久|多长|哪一|哪些|哪个|哪里|哪儿|何时|是否|"
    "请问|可以|应该|应当|必须|这种|这个|这些|那么|那个|他们|它们|根据|文档|[哪谁几吗呢吧啊的了是在有和与或被把这那它他她其请]"
)
_UNSPACED = re.compile(f"[{UNSPACED}]")
_SPACED_WORD = re.compile(rf"[^\W\d_{UNSPACED}]+")
_OPEN = re.compile(r"\b(?:who|whom|whose|what|when|where|why|how)\b|[谁哪几]|什么|多[少久长]|如何|怎")
_CHOICE = re.compile(r"\b(?:or|between)\b|还是|或")

_SUMMARY = re.compile(
    r"""^\W*(?:(?:please|can|could|would|you|briefly|now)\s+)*
      (?: summari[sz]e | sum\s+up | tl;?dr | outline
        | (?:(?:give|write|provide|make)\s+(?:me\s+)?)?(?:an?\s+)?(?:(?:short|brief|quick)\s+)?
          (?:summary|overview|synopsis)(?=\W*$|\s+of\b)
        | what(?:\s+is|\s+are|'s)\s+(?:the\s+(?:main|key)\s+(?:points|takeaways)|the\s+gist)
        | what(?:\s+is|\s+are|'s)(?=\s+(?:this|these|the|it)\b(?:\s+\w+)?\s+about\W*$) )
    | (?:总结|概括|概述|归纳|综述)一下
    | (?:^\W*|请|帮我|简要|简单)(?:总结|概括|概述|归纳)
    | (?:写|生成|做)[一个份段篇]*(?:摘要|总结) | ^\W*摘要\W*$
    | 主要内容 | (?:主要)?(?:讲|说)(?:了|的是)(?:些)?什么 | 有哪些要点 | 要点(?:是什么|有哪些)""",
    re.VERBOSE,
)
# Words for the documents themselves, and for the form of the summary.
_WHOLE = re.compile(
    r"""\b(?:in|as|using|with|under)\s+(?:a\s+|at\s+most\s+)?(?:\w+\s+){0,2}?
        (?:sentences?|words|paragraphs?|lines?|bullets?|points|list|english|chinese)\b
    | \b(?:files?|pdfs?|papers?|reports?|contracts?|agreements?|articles?|books?|laws?|contents?|everything|all|whole|
        entire|briefly|main|key|points|attached)\b
    | 用?[\d一二三四五几百]+[个句条点]?[话字]?(?:以内)? | 用[中英]文 | [这该本整全][篇份个部本]?
    | 文件|文章|文本|合同|协议|报告|论文|法律|材料|内容|要点|简要|简单|帮我|一下|给我|[文书]""",
    re.VERBOSE,
)

_CLAUSES = r"(?:clauses|sections|articles|provisions|paragraphs)"
_OCCASIONS = r"(?:ways|cases|grounds|situations|circumstances|rights|obligations|duties|deadlines|risks)"
# The words that ask for all of something. What is left of the question is the something.
_ALL = re.compile(
    rf"""^\W*(?:(?:please|can|could|would|you)\s+)*
      (?: (?:list|find|show|give|name|identify|enumerate|quote|tell|what\s+are)(?:\s+(?:me|us|out))?
          \s+(?:all|every|each)(?:\s+of)?(?:\s+the)?
        | (?:which|what|list(?:\s+the)?|find(?:\s+the)?)(?=\s+{_CLAUSES}\b)
        | (?:in\s+)?how\s+many(?=\s+(?:\w+\s+){{0,2}}?(?:{_CLAUSES}|{_OCCASIONS})\b) )\s
    | 请?(?:帮我)?(?:列出|列举|找出|罗列)(?:一下)?(?=.*(?:所有|全部)) | 有?哪[些几]个?(?:条款|条文|条)
    | (?:一共|总共|共)?有?(?:多少|几)[个条处种项]?(?=.{{0,10}}(?:条款|情形|情况|方式)\W*$|条款)""",
    re.VERBOSE | re.IGNORECASE,
)
_AROUND_TOPIC = re.compile(
    rf"""^\s*(?:{_CLAUSES}|clause|provision)\s+(?:that\s+|which\s+)?
        (?:are\s+about|about|on|concern|mention|deal\s+with|cover|are(?!\s+there))?\b
    | \b(?:(?:are|is)\s+there|(?:does|do)\s+(?:it|th\w+\s+\w+)\s+(?:have|contain|give|set))\b
    | \b(?:in|under|of)\s+(?:this|these|the)\s+(?:\w+\s+){{0,3}}(?:contract|agreement|document|lease|file|text)s?\W*$
    | (?:这份|这个|本|该)?(?:合同|协议|文档|文件)(?:中|里|内)的?
    | (?:所有|全部)的? | ^\W*(?:涉及|关于|规定了|约定了)""",
    re.VERBOSE | re.IGNORECASE,
)
_SEVERAL = re.compile(
    r"""^\W*(?:please\s+)?(?:list|enumerate)\b | \bwhat\s+are\s+(?:the|its|their|my|our)\b
    | \bhow\s+many\b.*\b(?:are\s+(?:there|listed|mentioned|named)|contains?|lists?|mentions?)\b
    | 哪些 | 哪几 | 列[出举]""",
    re.VERBOSE,
)
_ASKING = re.compile(r"^\W*(?:what\s+(?:are|is)|list|which|what)\s+(?:the\s+)?|[有是]?(?:哪些|什么)\W*$", re.IGNORECASE)
_HOW_MANY = re.compile(r"\bhow\s+many\b|多少|(?<!哪)几")
_RISK = re.compile(
    r"\b(?:risk[sy]?|unfair|unfavou?rable|onerous|dangerous|problematic|red\s+flags?)\b|风险|不利|不公平|霸王|陷阱|坑"
)
_BESIDE_RISK = re.compile(
    rf"\b(?:{_CLAUSES}|clause|terms|contract|agreement|legal|potential|main|all|find)\b|条款|合同|协议|法律|存在|潜在|对?我[方们]?|点"
)


def subject_terms(text: str) -> set[str]:
    """The terms of `text` without those that only make it a question or a sentence."""
    return set(terms(_CHINESE.sub("，", fold(text)))) - _FUNCTION_TERMS


def language_of(text: str) -> Language:
    """A word is worth about two characters, and Chinese borrows English names more often than the reverse."""
    return "zh" if len(_UNSPACED.findall(text)) > len(_SPACED_WORD.findall(text)) else "en"


def clauses_of(sentence: str) -> list[str]:
    return re.split(r"[;；，、]|,\s|\s(?:and|but|while|versus|compared)\s", sentence)


def is_open(question: str) -> bool:
    """Whether an answer must say something new, which a yes, a no or one of the question's own choices need not."""
    return bool(_OPEN.search(folded := fold(question))) and not _CHOICE.search(folded)


def summary_topic(question: str) -> str | None:
    """None if no summary is asked for. Otherwise its topic, which is empty for the documents as a whole."""
    rest, found = _SUMMARY.subn(" ", fold(question))
    if not found:
        return None
    topic = " ".join(_WHOLE.sub(" ", rest).split()).strip(" .,?!。")
    return topic if subject_terms(topic) else ""


def listed_topic(question: str) -> str | None:
    """What is wanted, if the question asks for all of it or for how many clauses there are of it."""
    rest, found = _ALL.subn(" ", question)
    if not found:
        return None
    topic = " ".join(_AROUND_TOPIC.sub(" ", rest).split()).strip(" .,:?!。，：？！")
    return topic if subject_terms(topic) else None


def topic_of(question: str) -> str:
    """As a description of the clauses that would answer it."""
    return listed_topic(question) or _ASKING.sub("", question).strip(" ?？") or question


def asks_for_several(question: str) -> bool:
    return bool(_SEVERAL.search(fold(question)) or _ALL.search(question))


def counts_clauses(question: str) -> bool:
    """Unlike a question that counts grounds or deadlines, of which one clause may hold several."""
    return asks_how_many(question) and bool(re.search(rf"\b{_CLAUSES}\b|条款|条文", fold(question)))


def asks_how_many(question: str) -> bool:
    return bool(_HOW_MANY.search(fold(question)))


def asks_for_risks(question: str) -> bool:
    """In general, unlike a question about the risk of loss."""
    rest, found = _RISK.subn(" ", fold(listed_topic(question) or _AROUND_TOPIC.sub(" ", question)))
    return bool(found) and not subject_terms(_BESIDE_RISK.sub(" ", rest))


def as_question(topic: str) -> str:
    """A field's name or a topic, in the form that evidence is calibrated on."""
    if "?" in fold(topic):
        return topic
    topic = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", topic).strip().rstrip(".。")
    if language_of(topic) == "zh":
        return f"{topic}是什么？"
    return f"What is the {re.sub('^the ', '', topic, flags=re.IGNORECASE)}?"
