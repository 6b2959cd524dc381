import pytest

from evoke_dist.recall.terms import terms


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("studies", "She studied it."),
        ("книги", "Он читал книгу."),
        ("STRASSE", "die Straße"),
        ("cafe\u0301", "un caf\u00e9"),
        ("\uff21\uff22\uff23", "abc"),
        ("北京", "他住在北京市。"),
        ("किताब", "यह किताब है"),
        ("coupon", "closeCoupon()"),
        ("coupon", "close_coupon()"),
    ],
)
def test_a_word_matches_its_other_forms(query, text):
    assert terms(query) and set(terms(query)) <= set(terms(text))
