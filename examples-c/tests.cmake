# Each example checks its own results, and exits with an error if they are wrong.

option(UNDER_VALGRIND "Run the examples under valgrind" OFF)
if(UNDER_VALGRIND)
  set(LAUNCHER valgrind --error-exitcode=1 --fair-sched=yes --num-callers=30 --leak-check=full
      --show-leak-kinds=all --errors-for-leak-kinds=all
      "--suppressions=${PROJECT_SOURCE_DIR}/valgrind.supp")
endif()

foreach(name kernels minimize custom_layer from_cpp)
  if(TARGET ${name})
    add_test(NAME ${name} COMMAND ${LAUNCHER} $<TARGET_FILE:${name}>)
  endif()
endforeach()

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
