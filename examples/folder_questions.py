"""Questions about a folder, with citations. A second run reads only the files that have changed.

python examples/folder_questions.py docs "Which ports does a cluster use?"
"""

import argparse

import evoke_dist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--session", default="folder")
    arguments = parser.parse_args()

    with evoke_dist.connect(attach=True) as client:  # shares the service of `evoke serve`, if that is running
        session = client.session(arguments.session, budget=1024)
        added = session.add_file(arguments.folder)
        print(f"{added.tokens:,} tokens, of which {added.prefilled_tokens:,} were prefilled")
        for question in arguments.questions:
            reply = session.ask(question, max_tokens=64, remember=False)
            print(f"\n{question}\n{reply.text}")
            if not reply.recalled:
                print("  (nothing was recalled, since the folder fits the budget or nothing matched)")
            strong = (block for block in reply.recalled if not block.is_header and not block.is_filler)
            for citation in dict.fromkeys(map(cite, strong)):
                print(f"  - {citation}")


def cite(block: evoke_dist.Recalled) -> str:
    place = block.section, block.page and f"page {block.page}", block.first_line and f"line {block.first_line}"
    return ", ".join(filter(None, (block.name, *place)))


if __name__ == "__main__":
    main()
