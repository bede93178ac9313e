// llama.cpp's parsers of tool calls, which it derives from a chat template.

#include "guard.h"
#include "shim.h"

#include "chat.h"
#include "json-schema-to-grammar.h"

#include <memory>

struct tl_tool_format {
    common_chat_parser_params parsing;
    std::string grammar;
    std::vector<common_grammar_trigger> triggers;
};

namespace {

const char * keep(const common_json & value) {
    thread_local std::string text;
    text = value.dump_safe();
    return text.c_str();
}

} // namespace

tl_tool_format * tl_tool_format_new(const char * source, const char * tools, bool is_parallel, bool is_required) {
    return guarded<tl_tool_format *>(nullptr, [&] {
        common_chat_templates_inputs inputs;
        inputs.messages = common_chat_msgs_parse_oaicompat(common_json::parse(R"([{"role": "user", "content": "?"}])"));
        inputs.tools = common_chat_tools_parse_oaicompat(common_json::parse(tools));
        inputs.tool_choice = is_required ? COMMON_CHAT_TOOL_CHOICE_REQUIRED : COMMON_CHAT_TOOL_CHOICE_AUTO;
        inputs.parallel_tool_calls = is_parallel;
        inputs.reasoning_format = COMMON_REASONING_FORMAT_AUTO;
        const common_chat_params params = common_chat_templates_apply(common_chat_templates_init(nullptr, source).get(), inputs);

        auto format = std::make_unique<tl_tool_format>(tl_tool_format{params, params.grammar, params.grammar_triggers});
        format->parsing.parser.load(params.parser);
        // The parser reads this text before an answer. Our answers come without their thoughts.
        if (!params.thinking_start_tag.empty()) {
            format->parsing.generation_prompt = params.generation_prompt.substr(0, params.generation_prompt.find(params.thinking_start_tag));
        }
        return format.release();
    });
}

void tl_tool_format_free(tl_tool_format * format) {
    delete format;
}

const char * tl_tool_format_grammar(const tl_tool_format * format) {
    return guarded<const char *>(nullptr, [&] {
        const auto add_calls = [&](const common_grammar_builder & builder) { format->parsing.parser.build_grammar(builder, true); };
        common_json words = common_json::array();
        for (const common_grammar_trigger & trigger : format->triggers) {
            if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD) {
                words.push_back(trigger.value);
            }
        }
        return keep(common_json::object({{"whole", format->grammar}, {"calls", build_grammar(add_calls)}, {"openers", words}}));
    });
}

const char * tl_tool_format_read(const tl_tool_format * format, const char * answer, size_t length) {
    return guarded<const char *>(nullptr, [&] {
        // This takes an answer that breaks off too. It throws only for one that no further text could mend.
        const common_chat_msg message = common_chat_parse(std::string(answer, length), false, format->parsing);
        common_json calls = common_json::array();
        for (const common_chat_tool_call & call : message.tool_calls) {
            calls.push_back(common_json::object({{"name", call.name}, {"arguments", call.arguments}}));
        }
        // That parser also passes over whatever follows the last call that it can read.
        const std::string input = format->parsing.generation_prompt + std::string(answer, length);
        common_peg_parse_context strict(input);
        const bool is_whole = !message.tool_calls.empty() && [&] {
            const common_peg_parse_result result = format->parsing.parser.parse(strict);
            return result.success() && input.find_first_not_of(" \t\r\n", result.end) == std::string::npos;
        }();
        return keep(common_json::object({{"content", message.content}, {"calls", calls}, {"is_whole", is_whole}}));
    });
}
