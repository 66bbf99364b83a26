# The constants in generate/lookup.py were chosen with `tuning`. Figures come from `held_out`.
tuning:
  edits:
    - |-
      Correct the spelling mistakes in this text, and give the whole text again:

      The library will be closed on Monday while the heating is repared. Books that are due on that day may be retured on Tuesday without a fine. The reading room on the second floor stays open, but visitors must use the side entrence. We are sorry for the trouble, and we thank you for your patiense.
    - |-
      Rename the variable `total` to `amount` in this code:

      def invoice(items, tax):
          total = 0
          for item in items:
              total += item.price * item.count
          if total > 100:
              total = total * 0.95
          total = total + total * tax
          return round(total, 2)
    - |-
      Rewrite this message so that it is more polite:

      Send me the report by Friday. The numbers for March are missing again, and the chart on page three is wrong. I need the corrected version before the meeting with the sales team. Tell me if you cannot do it in time.
    - |-
      Rewrite this text in the past tense:

      Every morning the baker opens his shop at six. He lights the oven, weighs the flour and shapes the loaves by hand. The first customers arrive before sunrise, and they wait outside in the cold. By noon the shelves are empty, and he sweeps the floor and goes home.
  questions:
    - Why do leaves change colour in autumn?
    - Write a short story about a lighthouse keeper.
    - What should I think about before adopting a dog?
    - Explain what inflation is.
held_out:
  edits:
    - |-
      Fix the grammar of this text, and give the whole text again:

      Our team have finished the first version of the garden plan. There is three beds for vegetables and one for herbs, and each of them get at least six hours of sun. We was going to plant tomatoes by the wall, but the soil there are too dry. Next week we orders the seeds and build the fence.
    - |-
      Add type hints to this function:

      def merge_counts(first, second):
          merged = dict(first)
          for word, count in second.items():
              if word in merged:
                  merged[word] += count
              else:
                  merged[word] = count
          return sorted(merged.items(), key=lambda pair: -pair[1])
    - |-
      Rewrite this note so that it sounds more formal:

      Hi all, the server move is happening on Saturday night. Email and the shared drive will be down from ten until about two. Please save your stuff before you leave on Friday, and turn off your computers. Ping the help desk if anything looks weird on Monday.
    - |-
      Replace the name Maria with Elena in this text, and give the whole text again:

      Maria has worked at the harbour for eleven years. She began as a clerk in the customs office, where Maria learned to read shipping papers in four languages. Today Maria leads a team of nine people who plan where each container goes. Her colleagues say that Maria never forgets a ship.
  questions:
    - How do aeroplanes stay in the air?
    - Write a poem about the first snow of the year.
    - What are some good ways to learn a new language?
    - Explain the difference between weather and climate.
