LC_ALL=C
repeat_answer
