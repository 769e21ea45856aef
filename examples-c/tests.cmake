# Each example checks its own results, and exits with an error if they are wrong.

option(UNDER_VALGRIND "Run the examples under valgrind" OFF)
if(UNDER_VALGRIND)
  set(LAUNCHER valgrind --quiet --error-exitcode=1 --fair-sched=yes --num-callers=30 --leak-check=full
      --show-leak-kinds=all --errors-for-leak-kinds=all
      "--suppressions=${PROJECT_SOURCE_DIR}/valgrind.supp")
endif()

# An example that meets an error exits without freeing anything.
function(allow_leaks_after_error pattern)
  if(UNDER_VALGRIND AND pattern MATCHES "^error: ")
    set(LAUNCHER ${LAUNCHER} --leak-check=no PARENT_SCOPE)
  endif()
endfunction()

foreach(name kernels minimize custom_layer cpp_kernels cpp_train)
  if(TARGET ${name})
    add_test(NAME ${name} COMMAND ${LAUNCHER} $<TARGET_FILE:${name}>)
  endif()
endforeach()

if(TARGET cpp_layer)
  add_test(NAME cpp_layer COMMAND ${LAUNCHER} $<TARGET_FILE:cpp_layer> "${ROOT}/tests/data")
endif()

# Not under valgrind, which would judge whatever GPU driver is installed.
add_test(NAME devices COMMAND devices)
set_tests_properties(devices PROPERTIES PASS_REGULAR_EXPRESSION
  "cpu back end: available.*metal back end: not available: .*auto means .*opened cpu")
add_test(NAME devices.absent COMMAND devices --device cuda:999)
set_tests_properties(devices.absent PROPERTIES PASS_REGULAR_EXPRESSION
  "error: .*cuda:999.*(install|the index is 999)")

set(TRAIN_MLP $<TARGET_FILE:train_mlp> --data "${ROOT}/data/fashion-mnist")

function(expect_training name)
  add_test(NAME train_mlp.${name} COMMAND ${LAUNCHER} ${TRAIN_MLP} ${ARGN})
endfunction()

expect_training(adam --epochs 2 --min-accuracy 0.6
                --save test.safetensors --curve test.svg --json)
expect_training(sgd --optimizer sgd --batch-size 32 --epochs 3 --min-accuracy 0.7)
expect_training(gd --optimizer gd --loss mse --lr 0.02 --epochs 30 --min-accuracy 0.5)
expect_training(armijo --optimizer lbfgs --loss mse --epochs 30 --min-accuracy 0.65)
expect_training(wolfe --optimizer lbfgs --line-search wolfe --epochs 20 --min-accuracy 0.7)

function(expect_refusal name message)
  add_test(NAME train_mlp.${name} COMMAND ${TRAIN_MLP} ${ARGN})
  set_tests_properties(train_mlp.${name} PROPERTIES PASS_REGULAR_EXPRESSION "error: .*${message}")
endfunction()

expect_refusal(unknown_flag "no flag \"--fast\"" --fast)
expect_refusal(missing_value "--epochs needs a value" --epochs)
expect_refusal(negative_count "--epochs takes a whole number" --epochs -1)
expect_refusal(bad_number "--lr takes a number" --lr 1x)
expect_refusal(bad_choice "--optimizer takes gd" --optimizer ada)
expect_refusal(missing_data "found no nowhere/train-images" --data nowhere)
expect_refusal(divergence "PX_ERROR_DATA" --optimizer gd --loss mse --lr 1e6)
expect_refusal(untrained "test accuracy .* is below" --epochs 0 --min-accuracy 0.5)

# `lm` on the tiny models, against what transformers gave.
set(TINY "${ROOT}/tests/data")

function(expect_lm name pattern)
  add_test(NAME lm.${name} COMMAND ${LAUNCHER} $<TARGET_FILE:lm> ${ARGN})
  # With a pattern CTest ignores the exit status, so errors and valgrind's reports are looked for.
  set_tests_properties(lm.${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "${pattern}" FAIL_REGULAR_EXPRESSION "error: ;==[0-9]+== +at ")
endfunction()

foreach(model gpt2 llama mamba rwkv)
  file(READ "${TINY}/${model}/expected.json" expected)
  string(REGEX REPLACE ".*\"tokens\": .([0-9, ]+).*" "\\1" tokens "${expected}")
  string(REGEX REPLACE ".*\"losses\": .[0-9., ]+, ([0-9]\\.[0-9][0-9][0-9]).*" "\\1" loss "${expected}")
  set(GENERATE generate --model "${TINY}/${model}" --prompt "The heron")
  set(TRAIN train --model "${TINY}/${model}" --text "${TINY}/text.txt")

  expect_lm(${model}.generate "The heron.*{\"tokens\": .${tokens}., \"text\": \".+\", \"seconds\": "
            ${GENERATE} --tokens 8 --json)
  string(REGEX REPLACE ",.*" "" next "${tokens}")
  expect_lm(${model}.explain "\"relevance\": .[-0-9.e, ]+., \"next\": ${next},"
            explain --model "${TINY}/${model}" --prompt "The heron" --rule cp-lrp --html ${model}.html --json)
  expect_lm(${model}.train "\"loss\": ${loss}" ${TRAIN} --steps 10 --batch-size 2 --length 6
            --lr 0.01 --no-dropout --json)
  # Long enough to learn the text's beginning by heart.
  expect_lm(${model}.learn "saved " ${TRAIN} --from-scratch --no-dropout --precision bf16
            --steps 150 --length 20 --lr 0.01 --save ${model}-learned)
  expect_lm(${model}.recite "The heron stands in the river"
            generate --model ${model}-learned --prompt "The heron" --tokens 12 --precision f16)
  set_tests_properties(lm.${model}.learn PROPERTIES FIXTURES_SETUP ${model}-learned)
  set_tests_properties(lm.${model}.recite PROPERTIES FIXTURES_REQUIRED ${model}-learned)
endforeach()

set(GENERATE generate --model "${TINY}/gpt2")
set(TRAIN train --model "${TINY}/gpt2")
expect_lm(full_context "鷺 🐦.*context is full" ${GENERATE} --prompt "鷺 🐦"
          --temperature 0.8 --top-k 20 --top-p 0.9 --seed 1)

expect_lm(whole_characters "  \"\"\n[^\n]*  \"鷺\"\n" explain --model "${TINY}/gpt2" --prompt "鷺 a")

file(READ "${TINY}/text.txt" text)
string(REPLACE "\n" "\r\n" text "${text}")
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/windows.txt" "${text}")
expect_lm(line_ends "236 tokens" ${TRAIN} --text windows.txt --steps 1 --batch-size 2 --length 6)

# The second turn finds the first in its state.
file(COPY "${TINY}/llama/" DESTINATION chatting)
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/chatting/chat_template.jinja"
     "{% for message in messages %}{{ bos_token + message.content }}{% endfor %}")
add_test(NAME chat COMMAND sh -c "printf 'The heron\\r\\nstands\\n' | \"$@\"" sh
         ${LAUNCHER} $<TARGET_FILE:chat> --model chatting --system river --tokens 5)
set_tests_properties(chat PROPERTIES
  PASS_REGULAR_EXPRESSION "reused 0 tokens, read [0-9]+ and made 5.*reused [1-9]"
  FAIL_REGULAR_EXPRESSION "error: ;==[0-9]+== +at ")

function(expect_lm_refusal name message)
  add_test(NAME lm.${name} COMMAND lm ${ARGN})
  set_tests_properties(lm.${name} PROPERTIES PASS_REGULAR_EXPRESSION "error: .*${message}")
endfunction()

expect_lm_refusal(unknown_command "no command \"write\"" write)
expect_lm_refusal(no_model "--model is needed" generate --prompt a)
expect_lm_refusal(no_prompt "--prompt is needed" ${GENERATE})
add_test(NAME lm.empty_prompt COMMAND lm explain --model "${TINY}/gpt2" --prompt "")
set_tests_properties(lm.empty_prompt PROPERTIES PASS_REGULAR_EXPRESSION "error: the prompt is empty")
expect_lm_refusal(missing_model "nowhere/config.json" generate --model nowhere --prompt a)
expect_lm_refusal(missing_tokenizer "tokenizer.json" generate --model "${TINY}/gpt2-options" --prompt a)
expect_lm_refusal(long_prompt "context of 24" ${GENERATE} --prompt "ЖЖЖЖЖЖЖЖЖЖЖЖЖ")
expect_lm_refusal(bad_precision "--precision takes f32" ${GENERATE} --prompt a --precision f8)
expect_lm_refusal(bad_top_p "top_p is 2" ${GENERATE} --prompt a --top-p 2)
expect_lm_refusal(missing_text "nowhere: No such file" ${TRAIN} --text nowhere)
expect_lm_refusal(binary_text "is safetensors, expected plain text" ${TRAIN} --text "${TINY}/gpt2/model.safetensors")
expect_lm_refusal(short_text "too few for one batch" ${TRAIN} --text "${TINY}/text.txt" --batch-size 99)
expect_lm_refusal(long_rows "context of 24" ${TRAIN} --text "${TINY}/text.txt" --length 25)

add_test(NAME train_cnn COMMAND ${LAUNCHER} $<TARGET_FILE:train_cnn> --data "${ROOT}/data/fashion-mnist"
         --epochs 2 --min-accuracy 0.6 --save cnn.safetensors --json)

set_tests_properties(train_mlp.adam train_cnn PROPERTIES FIXTURES_SETUP checkpoints)
function(expect_explanation name pattern)
  allow_leaks_after_error("${pattern}")
  add_test(NAME explain.${name} COMMAND ${LAUNCHER} $<TARGET_FILE:explain> --data "${ROOT}/data/fashion-mnist"
           --out ${name}.png ${ARGN})
  set_tests_properties(explain.${name} PROPERTIES FIXTURES_REQUIRED checkpoints
    PASS_REGULAR_EXPRESSION "${pattern}" FAIL_REGULAR_EXPRESSION "==[0-9]+== +at ")
endfunction()

expect_explanation(dense "image  2: class 1 trouser .*wrote dense.png" --model test.safetensors)
expect_explanation(cnn "{\"class\": 8, .*}" --model cnn.safetensors --method epsilon-gamma-box --class 8 --json)
expect_explanation(bad_class "error: .*\"output\".*target is 10" --model cnn.safetensors --class 10)
expect_explanation(grad_cam "method: grad-cam, at node .*gain" --model cnn.safetensors --avoid-lrp)

function(expect_report name pattern program)
  add_test(NAME report.${name} COMMAND ${LAUNCHER} $<TARGET_FILE:${program}> --html ${name}.html ${ARGN})
  set_tests_properties(report.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${pattern}.*wrote ${name}.html"
    FAIL_REGULAR_EXPRESSION "==[0-9]+== +at ")
endfunction()

expect_report(picture "method: cp-lrp-gamma" explain --model "${TINY}/encoders/vit"
              --image "${TINY}/encoders/picture.png" --out picture.png --compare)
expect_report(text "method: attnlrp.class [0-9]" explain_text --model "${TINY}/encoders/distilbert"
              --text "The heron waits" --compare)
expect_report(similarity "score 1.000" explain_text --model "${TINY}/encoders/sentences" --text "A fish"
              --similar-to "A fish" --method most-faithful)
expect_report(reply "owes most.*owes most" explain_text --model "${TINY}/gpt2" --text "The heron" --reply 2)

# tests/python and `make parity` run classify on ResNets that they make or download.
add_test(NAME classify.no_model COMMAND classify --model nowhere --image "${TINY}/orange.jpg")
set_tests_properties(classify.no_model PROPERTIES PASS_REGULAR_EXPRESSION "error: .*nowhere/config.json")

# Under valgrind, learning these would take an hour.
if(UNDER_VALGRIND)
  set(RECALL --epochs 1)
  set(SEGMENTS --epochs 0)
else()
  set(RECALL --min-share 0.95)
  set(SEGMENTS --min-accuracy 0.98 --min-share 0.8)
endif()
add_test(NAME unet COMMAND ${LAUNCHER} $<TARGET_FILE:unet> ${SEGMENTS} --heatmap unet.png)
foreach(cell rnn lstm gru mamba rwkv retnet)
  add_test(NAME sequence.${cell} COMMAND ${LAUNCHER} $<TARGET_FILE:sequence> --cell ${cell}
           ${RECALL} --heatmap ${cell}.png)
endforeach()

add_test(NAME cartpole.dqn COMMAND cartpole --agent dqn --min-return 475 --curve dqn.svg)
add_test(NAME cartpole.reinforce COMMAND cartpole --agent reinforce --min-return 400 --curve reinforce.svg)
add_test(NAME cartpole.ppo COMMAND cartpole --agent ppo --min-return 475 --curve ppo.svg)
add_test(NAME rules COMMAND ${LAUNCHER} $<TARGET_FILE:rules>)

add_test(NAME route COMMAND ${LAUNCHER} $<TARGET_FILE:route> --device cpu)
add_test(NAME route.absent COMMAND route --device cuda:999 --out fallback.svg)
set_tests_properties(route PROPERTIES PASS_REGULAR_EXPRESSION "routed 8 of 8"
  FAIL_REGULAR_EXPRESSION "==[0-9]+== +at ")
set_tests_properties(route.absent PROPERTIES PASS_REGULAR_EXPRESSION "CPU instead.*cuda:999.*routed 8 of 8")
